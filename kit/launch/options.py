"""What to run and how, checked before anything starts."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import RanktraceError

DEVICES = ("auto", "cpu", "cuda")


def check_option(name: str, value: Any) -> Any:
    """The value to use for an option of a run, wherever it was given."""
    try:
        return _RULES[name](value)
    except ValueError as wanted:
        raise RanktraceError(f"{name} must be {wanted}, not {value!r}") from None
    except FileNotFoundError:
        raise RanktraceError(f"{name} {os.fspath(value)!r} is not an executable file") from None


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _device(value: Any) -> str:
    if value not in DEVICES:
        raise ValueError(f"one of {', '.join(DEVICES)}")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError("a whole number of at least 1")
    return value


def _seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError("a positive number of seconds")
    return value


def _words(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or any("\0" in str(word) for word in value):
        raise ValueError("a list of words")
    return tuple(str(word) for word in value)


def _path(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError("a path")
    return os.path.expanduser(text)


def _executable(value: Any) -> str:
    if not (found := shutil.which(_path(value))):
        raise FileNotFoundError
    # Not resolved: a virtual environment's python is a link, and its own path selects the environment.
    return os.path.abspath(found)


# A rule returns the value to use, or raises ValueError with the words that complete "must be ...".
_RULES: dict[str, Callable[[Any], Any]] = {
    "script": _path,
    "args": _words,
    "command": _words,
    "out": lambda value: Path(_path(value)),
    "fix": _switch,
    "ranks": _count,
    "device": _device,
    "python": _executable,
    "patience": _seconds,
    "timeout": _seconds,
    "stop": _switch,
    "cwd": lambda value: Path(_path(value)).absolute(),
    "exact_out": _switch,
}


@dataclass(frozen=True)
class Options:
    script: str | None = None
    args: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    out: Path | None = None
    fix: bool = False
    ranks: int | None = None
    device: str = "auto"
    python: str | None = None
    patience: float | None = None
    timeout: float | None = None
    stop: bool = True  # whether the launcher may signal the job of its own accord
    cwd: Path = Path()
    exact_out: bool = False  # refuse an `out` that is in use, instead of taking a numbered sibling

    @classmethod
    def checked(cls, **given: Any) -> Options:
        given = {"cwd": ".", **{name: value for name, value in given.items() if value is not None}}
        options = cls(**{name: check_option(name, value) for name, value in given.items()})
        options._check_target()
        return options

    def _check_target(self) -> None:
        if not os.path.isdir(self.cwd):
            raise RanktraceError(f"the working directory {self.cwd} does not exist")
        if bool(self.script) == bool(self.command):
            raise RanktraceError("give either a script or a command to run")
        if self.script and not os.path.isfile(self.cwd / self.script):
            problem = "is a folder" if os.path.isdir(self.cwd / self.script) else "does not exist"
            raise RanktraceError(f"the script {self.script} {problem}")
        if self.command:
            if self.ranks or self.python or self.args:
                raise RanktraceError("ranks, python and args go with a script; a command sets those itself")
            program = self.command[0]
            if not shutil.which(self.cwd / program if os.sep in program else program):
                raise RanktraceError(f"the command {program} was not found, or is not executable")

    @property
    def name(self) -> str:
        """A short name for the thing that runs."""
        scripts = [word for word in self.command if word.endswith(".py")]
        return Path(self.script or (scripts or self.command)[0]).stem

    def reproduction(self) -> list[str]:
        """The `ranktrace run` command that does the same."""
        words = ["ranktrace", "run", *(["--fix"] if self.fix else []), *([] if self.stop else ["--no-stop"])]
        device = None if self.device == "auto" else self.device
        valued = {"ranks": self.ranks, "device": device, "python": self.python}
        for name, value in {**valued, "patience": self.patience, "timeout": self.timeout}.items():
            if value is not None:
                words += [f"--{name}", f"{value:g}" if isinstance(value, float) else str(value)]
        return [*words, self.script, *self.args] if self.script else [*words, "--", *self.command]
