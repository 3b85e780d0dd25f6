"""Reads a notebook file, and refuses one that is not what nbformat's schema describes."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from ..errors import RanktraceError
from ..view.wording import one_line

LIMIT_MIB = 128


def read_limited(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read((LIMIT_MIB << 20) + 1)
    except OSError as error:
        raise RanktraceError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > LIMIT_MIB << 20:
        raise RanktraceError(f"{path} is refused: a notebook may be up to {LIMIT_MIB} MiB")
    return content


def read_notebook(path: Path) -> Any:
    """In version 4. Fields that the schema does not know, such as Colab adds, are allowed."""
    import nbformat

    content = read_limited(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about cells' ids, which are not used here.
            notebook = nbformat.convert(nbformat.reader.reads(content.decode("utf-8-sig")), 4)
            # A later version's schema would let through cells and outputs of kinds that cannot be shown.
            minor = min(notebook.nbformat_minor, nbformat.current_nbformat_minor)
            nbformat.validate(notebook, version=4, version_minor=minor, relax_add_props=True)
    except UnicodeDecodeError:
        raise RanktraceError(f"{path} is not a notebook: it is compressed, or is not UTF-8 text") from None
    except nbformat.ValidationError as error:
        where = "/".join(map(str, error.absolute_path))
        problem = one_line(f"at {where}, {error.message}" if where else error.message, 160)
        raise RanktraceError(f"{path} is not a notebook: {problem}") from None
    except (ValueError, AttributeError, TypeError, LookupError, AssertionError, RecursionError) as error:
        raise RanktraceError(f"{path} is not a notebook, or is cut short") from error
    return notebook
