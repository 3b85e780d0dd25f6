"""A timeout as NCCL has it: the watchdog aborts the rank that waited, and a launcher ends the rest."""

import signal

import pytest

from kit.diagnose.judge import judge
from kit.trace import layout
from kit.trace.model import Frame, Site
from tests.synthetic import Op, Simulation, world

A, B = world(2), world(2, "1")
ABORT = 1000


def aborted(programs, **second_rank):
    recording = Simulation(programs, on_device=True).finish()
    first, second = recording.attempt.traces.values()
    first.pulse, first.exit_time, first.exit_status = ABORT, ABORT + 1, -signal.SIGABRT
    second.flags, second.whereabouts = 0, Site((Frame("train.py", 40, "main", "save()", True),))
    vars(second).update(second_rank)
    return judge(recording)


@pytest.mark.parametrize(
    "ending",
    [
        {"pulse": ABORT - 1, "killed_at": ABORT + 2, "exit_status": -signal.SIGTERM},
        {"pulse": ABORT + 2, "exit_status": -signal.SIGKILL},
        {"pulse": ABORT + 3, "killed_at": ABORT + 2, "exit_status": 0, "flags": layout.EXITING},
        {"pulse": ABORT - 1, "killed_at": ABORT + 2, "exit_status": 0, "destroyed": {A: ABORT + 3}},
    ],
    ids=["by torchrun", "by the scheduler", "exits when asked", "cleans up when asked"],
)
def test_a_slow_rank_that_is_then_ended_has_not_left(ending):
    verdict = aborted([[Op("barrier", A, 1)] * 2, [Op("barrier", A, 1)]], exit_time=ABORT + 5, **ending)

    (finding,) = verdict.findings
    assert (verdict.outcome, finding.kind, finding.places[0].line) == ("crashed", "crash", 40)
    assert "rank 1 was not there yet" in str(finding)


def test_a_rank_that_was_already_leaving_has_left():
    ending = {"pulse": ABORT - 500, "flags": layout.EXITING, "killed_at": ABORT + 2, "exit_status": -signal.SIGTERM}

    verdict = aborted([[Op("barrier", A, 1)] * 2, [Op("barrier", A, 1)]], exit_time=ABORT + 5, **ending)

    assert verdict.outcome == "deadlock"
    assert "rank 1 has left" in verdict.findings[0].headline


def test_a_cycle_that_lasted_until_the_timeout_is_still_a_deadlock():
    programs = [[Op("barrier", A, 1), Op("barrier", B, 2)], [Op("barrier", B, 2), Op("barrier", A, 1)]]
    ending = {"pulse": ABORT, "killed_at": ABORT + 2, "exit_time": ABORT + 5, "exit_status": -signal.SIGTERM}

    assert aborted(programs, **ending).outcome == "deadlock"
