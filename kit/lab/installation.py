"""Where this installation keeps its notebooks, and how to make Jupyter use its Python."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import RanktraceError
from ..notebook.kernel import first_in_search_path

_PACKAGE = Path(__file__).resolve().parents[1]


def checkout() -> Path | None:
    """The checkout that this package runs from. A wheel has its notebooks inside the package instead."""
    return None if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent


def notebooks_folder() -> Path:
    folder = (checkout() or _PACKAGE) / "notebooks"
    if not folder.is_dir():
        raise RanktraceError("this installation has no notebooks: install ranktrace again")
    return folder


@contextmanager
def own_kernel() -> Iterator[Path]:
    """Inside the block, the kernel called python3 is this Python. Yields the private folder that says so."""
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Python 3 (ranktrace)",
        "language": "python",
    }
    with tempfile.TemporaryDirectory(prefix="ranktrace-kernel-") as data:
        folder = Path(data, "kernels", "python3")
        folder.mkdir(parents=True)
        (folder / "kernel.json").write_text(json.dumps(spec))
        with first_in_search_path("JUPYTER_PATH", data):
            yield Path(data)
