"""The steps of investigate.ipynb: trace or load, try the fix, write the report, and gate a CI job."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace

from .. import api
from ..api import Run
from ..errors import RanktraceError
from ..verdict.privacy import printable
from ..view import run_tables
from ..view.report import write_report
from ..view.table import Table
from .experiment import scenario_path, script_arguments


def trace_or_load(settings: SimpleNamespace) -> Run:
    """The saved run, or a new run of the script, or with neither a run of a bundled scenario."""
    if settings.saved_run:
        return api.load(settings.saved_run)
    if not settings.script:
        print("Neither script nor saved_run is set, so this traces a bundled scenario that hangs.")
    return _run(settings, "traced", fix=False)


def rerun_with_fix(run: Run, settings: SimpleNamespace) -> Run | None:
    """Run the script again with the fixed backend, or say why not."""
    if not run.findings:
        print("No rerun: there is no finding to fix.")
    elif run._recording.log and not run._recording.from_dumps:
        print("No rerun: a log does not show whether the fixed backend would help. Set script to trace the job.")
    elif not any(finding.fixed_by_backend for finding in run.findings):
        print("No rerun: the fixed backend does not cure what was found. The verdict's help says what to do.")
    elif settings.saved_run:
        print("No rerun of a saved run. The fixed backend would help: run the job with --fix, or RANKTRACE_FIX=1.")
    elif not settings.fix:
        print("No rerun: the fixed backend would help, but the parameter fix is false.")
    else:
        return _run(settings, "fixed", fix=True)
    return None


def audit(run: Run) -> list[Table]:
    """Each key's values beside the recomputed ones, and then any that are wrong."""
    return run_tables.audit(run.values) or [Table([], [], "This run holds no logged values.")]


def write_findings(run: Run, fixed: Run | None, out: Path) -> Path:
    """Write `out/report.html`: the run, and beside it the rerun if there was one."""
    return write_report([each._diagnosis for each in (run, fixed) if each], out / "report.html")


def gate(run: Run, report: Path) -> None:
    """Raise unless the run completed with no finding. A rerun with the fix does not count: it is not the user's job."""
    if run.findings or run.outcome != "completed":
        cause = run.findings[0].headline if run.findings else f"{run.outcome}: {run.verdict.summary}"
        raise RanktraceError(f"fail_on_finding: {printable(cause)} (see {report})")


def _run(settings: SimpleNamespace, name: str, fix: bool) -> Run:
    script, args, ranks = settings.script, settings.args, settings.ranks
    if not script:
        script, args = scenario_path("epoch_end"), [*script_arguments(devices=ranks or 2), *args]
    options = {option: getattr(settings, option) for option in ("device", "python", "patience", "timeout", "cwd")}
    return api.run(script, args, out=settings.out / name, fix=fix, ranks=ranks, **options)
