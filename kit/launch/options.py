"""What to run and how, checked before anything starts."""

from __future__ import annotations

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import RanktraceError

DEVICES = ("auto", "cpu", "cuda")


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
    cwd: Path = Path()
    exact_out: bool = False  # refuse an `out` that is in use, instead of taking a numbered sibling

    @classmethod
    def checked(cls, **given: Any) -> Options:
        given = {name: value for name, value in given.items() if value is not None}
        for name in ("args", "command"):
            if not isinstance(given.get(name, ()), list | tuple):
                raise RanktraceError(f"{name} must be a list of words, not {given[name]!r}")
            given[name] = tuple(str(word) for word in given.get(name, ()))
        for name in ("script", "python", "out", "cwd"):
            if name in given:
                if not isinstance(given[name], str | os.PathLike) or not os.fspath(given[name]):
                    raise RanktraceError(f"{name} must be a path, not {given[name]!r}")
                given[name] = os.path.expanduser(given[name])
        given["cwd"] = Path(given.get("cwd", ".")).absolute()
        if "out" in given:
            given["out"] = Path(given["out"])
        if "python" in given:
            # Not resolved: a virtual environment's python is a link, and its own path selects the environment.
            found = shutil.which(given["python"])
            if not found:
                raise RanktraceError(f"python {given['python']!r} is not an executable file")
            given["python"] = os.path.abspath(found)
        options = cls(**given)
        options._check_values()
        options._check_target()
        return options

    def _check_values(self) -> None:
        if not isinstance(self.fix, bool):
            raise RanktraceError(f"fix must be True or False, not {self.fix!r}")
        if self.device not in DEVICES:
            raise RanktraceError(f"device must be one of {', '.join(DEVICES)}, not {self.device!r}")
        if self.ranks is not None and (type(self.ranks) is not int or self.ranks < 1):
            raise RanktraceError(f"ranks must be a whole number of at least 1, not {self.ranks!r}")
        for name, seconds in (("patience", self.patience), ("timeout", self.timeout)):
            if seconds is not None and (type(seconds) not in (int, float) or not 0 < seconds < math.inf):
                raise RanktraceError(f"{name} must be a positive number of seconds, not {seconds!r}")

    def _check_target(self) -> None:
        if not self.cwd.is_dir():
            raise RanktraceError(f"the working directory {self.cwd} does not exist")
        if bool(self.script) == bool(self.command):
            raise RanktraceError("give either a script or a command to run")
        if self.script and not (self.cwd / self.script).is_file():
            problem = "is a folder" if (self.cwd / self.script).is_dir() else "does not exist"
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
        words = ["ranktrace", "run", *(["--fix"] if self.fix else [])]
        device = None if self.device == "auto" else self.device
        valued = {"ranks": self.ranks, "device": device, "python": self.python}
        for name, value in {**valued, "patience": self.patience, "timeout": self.timeout}.items():
            if value is not None:
                words += [f"--{name}", f"{value:g}" if isinstance(value, float) else str(value)]
        return [*words, self.script, *self.args] if self.script else [*words, "--", *self.command]
