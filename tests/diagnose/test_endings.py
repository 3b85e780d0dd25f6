"""Which of several dead ranks is blamed, in orders of events that real jobs reach only now and then."""

import signal

import pytest

from kit.diagnose.judge import judge
from kit.format.records import State
from kit.model.collective import Failure
from tests.support.synthetic import Op, Simulation, end, world

A = world(2)
LOST_ITS_PEER = Failure("RuntimeError", "Connection closed by peer", (), 1000, from_peer=True, fatal=True)


def test_a_rank_whose_trace_stopped_early_did_not_die_then():
    recording = Simulation([[Op("barrier", A, 1)]] * 2).finish()
    silent, raising = recording.attempt.traces.values()
    silent.incomplete = "the probe stopped recording"
    end(silent, last_seen=500, time=1002, status=1)
    end(raising, failure=Failure("KeyError", "'label'", (), 1000, fatal=True), time=1001, status=1)

    assert judge(recording).findings[0].headline == "crash: rank 1 raised KeyError: 'label'"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_rank_that_the_launcher_kills_after_another_was_killed_is_not_the_cause(number):
    recording = Simulation([[Op("barrier", A, 1)]] * 2).finish()
    cleaned_up, first = recording.attempt.traces.values()
    end(cleaned_up, last_seen=990, killed_at=1002, time=1003, status=-number, flags=0)
    end(first, last_seen=999, time=1001, status=-number, flags=0)

    (finding,) = judge(recording).findings

    assert (finding.ranks, finding.notes) == ([1], ["rank 0 ended only because of that"])


def second_rank_ends(last_ops, **ending):
    """Rank 0 loses its connection in a barrier that rank 1 never reaches."""
    recording = Simulation([[last_ops[0], Op("barrier", A, 2)], [last_ops[1]]]).finish()
    peer, ended = recording.attempt.traces.values()
    end(peer, failure=LOST_ITS_PEER, time=1001, status=1)
    end(ended, flags=0, time=1003, **ending)
    return recording


def test_an_exit_with_a_status_that_the_launchers_signal_overtakes_is_still_the_cause():
    leaving = Failure("SystemExit", "2", (), 900, exits=True)
    ending = {"failure": leaving, "destroyed": {A: 901}, "killed_at": 1002, "status": -signal.SIGTERM}

    verdict = judge(second_rank_ends([Op("barrier", A, 1)] * 2, **ending))

    assert (verdict.outcome, verdict.findings[0].headline) == ("crashed", "crash: rank 1 called sys.exit(2)")


@pytest.mark.parametrize(
    ("elements", "headline"), [(4, "crash: rank 1 was killed by SIGABRT"), (8, "mismatch: all_reduce has 4 float32")]
)
def test_an_abort_with_a_collective_still_open_is_gloos_only_if_the_ranks_disagree_about_it(elements, headline):
    last_ops = [Op("all_reduce", A, 1, 4), Op("all_reduce", A, 1, elements)]
    recording = second_rank_ends(last_ops, status=-signal.SIGABRT)
    recording.attempt.traces[1].calls["state"][-1] = State.OUTSTANDING

    verdict = judge(recording)

    assert verdict.outcome == "crashed"
    assert verdict.findings[0].headline.startswith(headline)


@pytest.mark.parametrize(
    "facts", [{"status": None}, {"status": -signal.SIGTERM, "killed_at": 999}], ids=["os._exit", "pool"]
)
@pytest.mark.parametrize(("job_succeeded", "outcome"), [(True, "completed"), (False, "crashed")])
def test_an_end_that_a_successful_job_expected_is_no_crash(facts, job_succeeded, outcome):
    recording = Simulation([[Op("barrier", A, 1)]] * 2).finish()
    for trace in recording.traces:
        end(trace, flags=0, time=1000, job_succeeded=job_succeeded, **facts)

    assert judge(recording).outcome == outcome


def test_a_rank_that_the_watchdog_aborts_for_its_own_devices_error_is_the_cause():
    error = "CUDA error: device-side assert triggered"
    recording = second_rank_ends([Op("barrier", A, 1)] * 2, status=-signal.SIGABRT, device_error=error)

    assert judge(recording).findings[0].headline == f"crash: rank 1 died: {error}"


def killed_in_a_job_that_succeeds(programs, number=signal.SIGKILL, **facts):
    recording = Simulation(programs).finish()
    for trace in recording.traces:
        end(trace, flags=0, time=1000, status=-number, job_succeeded=True, **facts)
    return recording


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_that_anyone_kills_once_their_collectives_are_done_did_not_crash(number):
    recording = killed_in_a_job_that_succeeds([[Op("barrier", A, 1)]] * 2, number)
    recording.traces[1].calls["state"][-1] = State.WAITING  # It had not yet woken up.

    verdict = judge(recording)

    assert (verdict.outcome, verdict.findings) == ("completed", [])
    assert "no collective left to do when killed" in " ".join(verdict.notes)


def test_nor_did_one_whose_handler_exits_when_its_pool_ends_it():
    recording = killed_in_a_job_that_succeeds([[Op("barrier", A, 1)]] * 2, killed_at=900)
    end(recording.traces[1], status=1, failure=Failure("SystemExit", "1", (), 950, exits=True))

    assert judge(recording).outcome == "completed"


@pytest.mark.parametrize("killed_at", [0, 900], ids=["from outside", "by the job"])
def test_a_rank_that_is_killed_in_mid_work_crashed_although_the_job_succeeds(killed_at):
    recording = second_rank_ends([Op("barrier", A, 1)] * 2, status=-signal.SIGKILL, killed_at=killed_at, last_seen=800)
    for trace in recording.traces:
        trace.exit.job_succeeded = True

    assert judge(recording).findings[0].headline == "crash: rank 1 was killed by SIGKILL"


def test_so_did_ranks_that_are_killed_inside_a_collective():
    recording = killed_in_a_job_that_succeeds([[Op("barrier", A, 1)]] * 2)
    for trace in recording.traces:
        trace.calls["state"][-1] = State.WAITING

    assert judge(recording).outcome == "crashed"
