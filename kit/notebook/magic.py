"""The cell magic `%%ranktrace`, which runs its cell as a script of its own."""

from __future__ import annotations

import ast
import hashlib
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ..errors import RanktraceError
from .kernel import end_run_all_on_error
from .mistakes import where_sought

# The script is kept, so that the run's command can be repeated.
_SCRIPTS = Path("runs", "cells")
_OPTIONS = click.Command(
    "%%ranktrace",
    add_help_option=False,
    params=[
        click.Option(["--out"]),
        click.Option(["--fix"], is_flag=True),
        click.Option(["--ranks"], type=int),
        click.Option(["--device"]),
        click.Option(["--python"]),
        click.Option(["--patience"], type=float),
        click.Option(["--timeout"], type=float),
        click.Option(["--no-stop"], is_flag=True),
        click.Argument(["args"], nargs=-1),
    ],
)


def register_magic(shell: Any, run: Callable[..., Any]) -> None:
    """`run` is `kit.run`."""
    typed = ""

    def remember(info: Any) -> None:
        nonlocal typed
        typed = info.raw_cell or ""

    def ranktrace(line: str, cell: str) -> Any:
        """Run this cell as a script, in processes of its own, and show the verdict. The cell's value is the run.

        %%ranktrace [--ranks N] [--fix] [--device auto|cpu|cuda] [--python EXE] [--patience S] [--timeout S]
                    [--no-stop] [--out DIR] [-- ARGUMENTS OF THE SCRIPT]

        The options are those of `ranktrace run`. The cell cannot see the notebook's variables or imports.
        """
        options = _parse(line)
        source = _blank_lines(typed) + "# %%ranktrace\n" + cell
        if not options["python"]:  # Another Python may know other syntax.
            _check_syntax(source)
        script = _save(source)
        with _importable(os.getcwd()):
            return run(script, stop=not options.pop("no_stop"), **options)

    end_run_all_on_error()
    shell.events.register("pre_run_cell", remember)
    shell.register_magic_function(ranktrace, "cell")


def _parse(line: str) -> dict[str, Any]:
    try:
        return _OPTIONS.make_context(_OPTIONS.name, shlex.split(line)).params
    except click.ClickException as error:
        raise RanktraceError(error.format_message()) from None
    except ValueError as error:
        raise RanktraceError(f"cannot read the options of %%ranktrace: {error}") from None


def _blank_lines(typed: str) -> str:
    """IPython drops those above the magic, and the cell's line numbers count them."""
    above, magic, _ = typed.partition("%%ranktrace")
    return "\n" * above.count("\n") if magic and not above.strip() else ""


def _check_syntax(source: str) -> None:
    try:
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        line, text = getattr(error, "lineno", None), getattr(error, "text", None) or ""
        reason = "a script cannot use % or !" if text.lstrip().startswith(("%", "!")) else error.args[0]
        raise RanktraceError(f"{f'line {line} of ' if line else ''}the cell is not Python: {reason}") from None


def _save(source: str) -> Path:
    content = source.encode(errors="replace")
    script = _SCRIPTS / hashlib.sha256(content).hexdigest()[:12] / "cell.py"
    try:
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_bytes(content)
    except OSError as error:
        raise RanktraceError(f"cannot save the cell as {script}: {error.strerror}{where_sought(script)}") from None
    return script


@contextmanager
def _importable(folder: str) -> Iterator[None]:
    """Lets the ranks import the modules beside the notebook, as its other cells can."""
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, before]))
    try:
        yield
    finally:
        if before is None:
            del os.environ["PYTHONPATH"]
        else:
            os.environ["PYTHONPATH"] = before
