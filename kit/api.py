"""The facade that notebooks and the command use: run, load, and the Run that they return."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from .diagnose.audit import LoggedValue
from .diagnosis import Diagnosis
from .errors import RanktraceError, VerdictError, require
from .launch.display.progress import Progress
from .launch.options import OPTIONS, Options
from .notebook.mistakes import hide_tracebacks, naming_the_working_directory
from .privacy.scrubber import Scrubber
from .verdict.verdict import Finding, Verdict, run_html

if TYPE_CHECKING:
    from .view.report.comparison import Comparison
    from .view.timeline.timeline import Timeline

PathLike = str | os.PathLike[str]

hide_tracebacks()


class ReportPath(PosixPath):
    """A notebook shows it as a link."""

    def _repr_html_(self) -> str:
        # Jupyter resolves a link from the notebook's folder, which is where a kernel starts.
        address = quote(Scrubber().text(os.path.relpath(self)))
        return f'<a href="./{address}" target="_blank">{escape(Scrubber().text(str(self)))}</a>'


class Run:
    """A finished run. Get one from `kit.run` or `kit.load`."""

    def __init__(self, diagnosis: Diagnosis, *, was_run_here: bool = False, was_stopped: bool = False) -> None:
        self.folder = diagnosis.folder
        # Stop may be pressed on a run that is already ending with an outcome of its own.
        self._was_run_here, self._was_stopped = was_run_here, was_stopped
        self._diagnosis, self._recording = diagnosis, diagnosis.recording

    @property
    def verdict(self) -> Verdict:
        return self._diagnosis.verdict

    @property
    def outcome(self) -> str:
        return self.verdict.outcome

    @property
    def findings(self) -> list[Finding]:
        return self.verdict.findings

    @property
    def values(self) -> list[LoggedValue]:
        """Every value that Lightning reported, beside the one that plain arithmetic gives, oldest first."""
        return self._diagnosis.values

    def check(self) -> Run:
        """Raise `kit.VerdictError` unless the run completed with no finding. A warning is one, and a hint is not."""
        __tracebackhide__ = True  # pytest then shows the test's own line, and the verdict.
        if self.findings or not self.verdict.ok:
            raise VerdictError(str(self.verdict))
        return self

    def output(self, rank: int = 0) -> str:
        """What a rank printed."""
        return self._diagnosis.output(rank)

    def timeline(self, **options: Any) -> Timeline:
        """A lane of collectives for each rank. By default it shows the part that matters."""
        from .view.timeline.timeline import Timeline

        if isinstance(options.get("around"), Run):
            options["around"] = options["around"]._diagnosis
        return Timeline(self._diagnosis, **options)

    def explore(self) -> Any:
        """A widget that steps through the collectives, with every rank's stack side by side."""
        require("the explorer", "ipywidgets")
        from .notebook.explorer import Explorer

        return Explorer(self._diagnosis)

    def report(self, path: PathLike) -> Path:
        """Write the run as one HTML file that makes no network request. A notebook shows its path as a link."""
        from .view.report.report import write_report

        return ReportPath(write_report([self._diagnosis], Path(path)))

    def __repr__(self) -> str:
        return f"Run in {self.folder}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        return run_html(self.verdict, self.folder)


def load(folder: PathLike, *more: PathLike) -> Run:
    """Open a run folder, several nodes' folders copied together, or a dead job's logs and Flight Recorder dumps."""
    with naming_the_working_directory(folder, *more):
        return Run(Diagnosis.of(folder, *more))


def run(script: PathLike | None = None, args: Sequence[Any] = (), *, quiet: bool = False, **given: Any) -> Run:
    """Run a script, or any launcher's `command`, under the probe. A hang or a crash is a result, not an exception.

    The options are those of `ranktrace run`, except that a folder `out` that is in use gets a numbered sibling.
    Ctrl-C ends the job, saves the run, and is then raised as KeyboardInterrupt.
    """
    inspect.signature(run).bind(**given)  # An unknown keyword is a TypeError, as for any function.
    with naming_the_working_directory(script, cwd=given.get("cwd")):
        options = Options.checked(script=script, args=args, **given)
    if quiet:
        return execute(options)
    from .notebook.live import watch

    pressed = threading.Event()
    return Run(watch(options, pressed), was_run_here=True, was_stopped=pressed.is_set())


def _with_each_option(signature: inspect.Signature) -> inspect.Signature:
    """So that help() and a notebook's completion list them."""
    script, args, quiet, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
        for name, option in OPTIONS.items()
        if name not in signature.parameters
    ]
    return signature.replace(parameters=[script, args, *keywords, quiet])


run.__signature__ = _with_each_option(inspect.signature(run))  # type: ignore[attr-defined]


def execute(
    options: Options, show: Callable[[Progress], None] | None = None, stop: threading.Event | None = None
) -> Run:
    """Run to the end, calling `show` two to ten times a second. Setting `stop`, from any thread, interrupts the run."""
    from .launch.job import run_job

    finished = run_job(options, show, stop)
    finished.raise_signal()
    return Run(finished.diagnosis, was_run_here=True)


def compare(before: Run, after: Run) -> Comparison:
    """Two runs side by side: verdicts, timelines, collective counts, and each logged value's curve."""
    from .view.report.comparison import Comparison

    for given in (before, after):
        if not isinstance(given, Run):
            raise RanktraceError(f"compare needs two runs from kit.run or kit.load, not a {type(given).__name__}")
    return Comparison(before._diagnosis, after._diagnosis)
