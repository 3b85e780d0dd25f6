"""Checks a notebook's parameters, since papermill enforces no types and only warns about a misspelt name."""

from __future__ import annotations

import ast
import difflib
import os
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..errors import RanktraceError
from ..launch.options import check_option

# A rule returns the value to use, or raises ValueError with the words that complete "must be ...". Those for the
# options of a run only convert papermill's text, and leave the check to the launcher's.
Rule = Callable[[Any], Any]

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _switch(value: Any) -> bool:
    if str(value).lower() not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[str(value).lower()]


def _whole(least: int) -> Rule:
    def rule(value: Any) -> int:
        if not str(value).isdecimal() or int(value) < least:
            raise ValueError(f"a whole number of at least {least}")
        return int(value)

    return rule


def _counts(value: Any) -> list[int]:
    items = value if isinstance(value, list | tuple) else str(value).strip("[]").replace(",", " ").split()
    if not items or not all(str(item).isdecimal() and int(item) > 0 for item in items):
        raise ValueError('positive whole numbers, such as "1 10 100"')
    return sorted({int(item) for item in items})


def _option(name: str, convert: Callable[[str], Any] | None = None) -> Rule:
    def rule(value: Any) -> Any:
        with suppress(ValueError):  # The check then says what is wanted.
            value = convert(str(value)) if convert else value
        return check_option(name, value)

    return rule


def _path_option(name: str) -> Rule:
    # papermill turns a name such as 2024 into a number.
    return lambda value: Path(check_option(name, str(value) if type(value) is int else value))


def _existing_folder(value: Any) -> Path:
    path = Path(os.path.expanduser(str(value)))
    if not os.path.isdir(path):
        raise ValueError("a folder that exists")
    return path


def _existing_path(value: Any) -> Path:
    path = Path(os.path.expanduser(str(value)))
    if not os.path.exists(path):
        raise ValueError("a file or a folder that exists")
    return path


def _output_folder(value: Any) -> Path:
    path = _path_option("out")(value)
    with suppress(OSError):
        nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
        if nearest.is_dir() and os.access(nearest, os.W_OK):
            return path
    raise ValueError("a folder that can be written to")


def words(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [str(word) for word in value]
    if isinstance(value, dict):
        raise ValueError("a command line or a list of words")
    try:
        return [] if value is None else shlex.split(str(value))
    except ValueError:
        raise ValueError("a command line with every quote closed") from None


def _optional(rule: Rule) -> Rule:
    return lambda value: None if value in (None, "", "None", "none") else rule(value)


_SHARED: dict[str, Rule] = {"device": _option("device"), "out": _output_folder, "python": _optional(_option("python"))}
_DEMO: dict[str, Rule] = {
    **_SHARED,
    "ranks": _whole(2),
    "epochs": _whole(1),
    "keys": _counts,
    "steps": _whole(1),
    "rounds": _whole(1),
}
_INVESTIGATION: dict[str, Rule] = {
    **_SHARED,
    "script": _optional(_path_option("script")),
    "args": words,
    "cwd": _optional(_existing_folder),
    "saved_run": _optional(_existing_path),
    "ranks": _optional(_option("ranks", int)),
    "patience": _optional(_option("patience", float)),
    "timeout": _optional(_option("timeout", float)),
    "fix": _switch,
    "fail_on_finding": _switch,
}


def check_demo(**given: Any) -> SimpleNamespace:
    """The parameters of a numbered notebook, each with its proper type."""
    return _check(given, _DEMO)


def check_investigation(variables: Mapping[str, Any]) -> SimpleNamespace:
    """The parameters among the variables of investigate.ipynb, each with its proper type."""
    settings = _check({name: variables[name] for name in _INVESTIGATION}, _INVESTIGATION)
    if settings.script and settings.saved_run:
        raise RanktraceError("give the parameter script or the parameter saved_run, not both")
    if settings.script and not os.path.isfile((settings.cwd or Path()) / settings.script):
        raise RanktraceError(f"the parameter script must be a file that exists, not {str(settings.script)!r}")
    if settings.fail_on_finding and not (settings.script or settings.saved_run):
        raise RanktraceError("the parameter fail_on_finding needs the parameter script or saved_run")
    return settings


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
            raise RanktraceError(f"there is no parameter {name}: {hint}")


def _check(given: dict[str, Any], rules: dict[str, Rule]) -> SimpleNamespace:
    refuse_unknown(_injected_names(), given)
    settings = SimpleNamespace()
    for name, value in given.items():
        try:
            setattr(settings, name, rules[name](value))
        except ValueError as wanted:
            raise RanktraceError(f"the parameter {name} must be {wanted}, not {value!r}") from None
        except RanktraceError as refusal:
            raise RanktraceError(f"the parameter {refusal}") from None
    return settings


def _injected_names() -> list[str]:
    """The names set by the cell that papermill inserts, which runs just before the one that checks them."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    cells = shell.user_ns.get("In", []) if shell else []
    if len(cells) < 2 or not cells[-2].startswith("# Parameters\n"):
        return []
    assignments = (node for node in ast.parse(cells[-2]).body if isinstance(node, ast.Assign))
    return [target.id for node in assignments for target in node.targets if isinstance(target, ast.Name)]
