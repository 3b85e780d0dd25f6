"""A timeout as NCCL has it: the watchdog aborts the rank that waited, and a launcher ends the rest."""

import signal

import pytest

from kit.diagnose.judge import judge
from kit.format.frames import Frame
from kit.format.records import RankFlag
from kit.model.collective import Failure, Site
from tests.support.synthetic import Op, Simulation, end, world

A, B = world(2), world(2, "1")
ABORT = 1000


def aborted(programs, **second_rank):
    recording = Simulation(programs, on_device=True).finish()
    first, second = recording.attempt.traces.values()
    first.heartbeat.time, first.exit.time, first.exit.status = ABORT, ABORT + 1, -signal.SIGABRT
    second.heartbeat.flags, second.heartbeat.whereabouts = 0, Site((Frame("train.py", 40, "main", "save()", True),))
    end(second, **second_rank)
    return judge(recording)


@pytest.mark.parametrize(
    "ending",
    [
        {"last_seen": ABORT - 1, "killed_at": ABORT + 2, "status": -signal.SIGTERM},
        {"last_seen": ABORT + 2, "status": -signal.SIGKILL},
        {"last_seen": ABORT + 3, "killed_at": ABORT + 2, "status": 0, "flags": RankFlag.EXITING},
        {"last_seen": ABORT - 1, "killed_at": ABORT + 2, "status": 0, "destroyed": {A: ABORT + 3}},
    ],
    ids=["by torchrun", "by the scheduler", "exits when asked", "cleans up when asked"],
)
def test_a_slow_rank_that_is_then_ended_has_not_left(ending):
    verdict = aborted([[Op("barrier", A, 1)] * 2, [Op("barrier", A, 1)]], time=ABORT + 5, **ending)

    (finding,) = verdict.findings
    assert (verdict.outcome, finding.kind, finding.places[0].line) == ("crashed", "crash", 40)
    assert "rank 1 was not there yet" in str(finding)


def test_a_rank_that_was_already_leaving_has_left():
    ending = {"last_seen": ABORT - 500, "flags": RankFlag.EXITING, "killed_at": ABORT + 2, "status": -signal.SIGTERM}

    verdict = aborted([[Op("barrier", A, 1)] * 2, [Op("barrier", A, 1)]], time=ABORT + 5, **ending)

    assert verdict.outcome == "deadlock"
    assert "rank 1 has left" in verdict.findings[0].headline


def test_a_cycle_that_lasted_until_the_timeout_is_still_a_deadlock():
    programs = [[Op("barrier", A, 1), Op("barrier", B, 2)], [Op("barrier", B, 2), Op("barrier", A, 1)]]
    ending = {"last_seen": ABORT, "killed_at": ABORT + 2, "time": ABORT + 5, "status": -signal.SIGTERM}

    assert aborted(programs, **ending).outcome == "deadlock"


def test_an_abort_whose_status_nobody_collected_is_still_the_watchdogs():
    recording = Simulation([[Op("barrier", A, 1)] * 2, [Op("barrier", A, 1)]], on_device=True).finish()
    end(recording.traces[0], last_seen=ABORT, time=ABORT + 1, failure=Failure("signal", "Aborted", time=ABORT))
    end(recording.traces[1], last_seen=ABORT + 2, flags=0)

    assert judge(recording).findings[0].ranks == [1]
