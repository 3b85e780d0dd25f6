from pathlib import Path
from types import SimpleNamespace

import pytest

from kit.errors import RanktraceError
from kit.lab import investigation
from kit.model.recording import Recording
from kit.verdict.verdict import Finding, Verdict

CURABLE = Finding("error", "deadlock", "deadlock: curable", fixed_by_backend=True)
INCURABLE = Finding("error", "crash", "crash: incurable")
WARNING = Finding("warning", "monitor", "warning: unsynced")


def run_with(outcome, *findings):
    verdict = Verdict(outcome, list(findings))
    return SimpleNamespace(outcome=outcome, findings=verdict.findings, verdict=verdict, _recording=Recording())


@pytest.mark.parametrize(
    ("findings", "fix", "saved_run", "reason"),
    [
        ([], True, None, "no finding"),
        ([INCURABLE], True, None, "does not cure"),
        ([CURABLE], False, None, "fix is false"),
        ([CURABLE], True, Path("saved"), "saved run"),
    ],
)
def test_it_says_why_there_is_no_rerun(capsys, findings, fix, saved_run, reason):
    settings = SimpleNamespace(fix=fix, saved_run=saved_run)

    assert investigation.rerun_with_fix(run_with("completed", *findings), settings) is None
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize("run", [run_with("completed", WARNING), run_with("timeout"), run_with("unknown")])
def test_the_gate_fails_on_a_warning_and_on_a_run_that_did_not_complete(run):
    with pytest.raises(RanktraceError, match=r"report\.html"):
        investigation.gate(run, Path("report.html"))
