"""What is, and is not, proof of a deadlock."""

import pytest

from kit.diagnose.judge import judge
from kit.format.frames import Frame
from kit.format.launch import Outcome
from kit.format.records import RankFlag
from kit.model.collective import Site
from kit.model.recording import Recording
from kit.verdict.verdict import name_ranks
from tests.support.synthetic import Op, Simulation, end, world

A, B = world(2), world(2, "1")


def crossed(first=A, **options):
    return [[Op("barrier", first, 1, **options), Op("barrier", B, 2)], [Op("barrier", B, 2), Op("barrier", first, 1)]]


def test_an_empty_recording_is_not_healthy():
    assert not judge(Recording()).ok


def test_a_cycle_across_groups_is_proof():
    assert judge(Simulation(crossed()).finish()).outcome == "deadlock"


def test_a_wait_with_its_own_timeout_is_not():
    assert judge(Simulation(crossed(timed=True)).finish()).outcome == "unknown"


def test_a_group_with_a_short_timeout_is_not():
    assert judge(Simulation(crossed(world(2, timeout=30.0))).finish()).outcome == "unknown"


def test_a_cycle_that_another_thread_could_break_is_a_stall_that_says_why():
    recording = Simulation(crossed()).finish()
    recording.attempt.traces[1].heartbeat.flags |= RankFlag.OTHER_THREADS
    recording.launches[0].stopped = Outcome.STALLED

    verdict = judge(recording)

    assert verdict.outcome == "stalled"
    assert "rank 1: another of its threads" in str(verdict.findings[0])


def test_nothing_is_proven_through_an_incomplete_trace():
    recording = Simulation(crossed()).finish()
    recording.attempt.traces[1].incomplete = "the probe stopped recording"

    verdict = judge(recording)

    assert (verdict.outcome, verdict.findings, verdict.trace_complete) == ("unknown", [], False)


def test_with_ranks_out_of_sight_a_mismatch_is_shown_but_no_deadlock_is_declared():
    everyone = world(4)
    programs = [[Op("barrier" if rank else "all_reduce", everyone, 1 + rank)] for rank in range(4)]
    recording = Simulation(programs).finish()
    del recording.attempt.traces[2], recording.attempt.traces[3]

    verdict = judge(recording)

    assert (verdict.outcome, verdict.missing_ranks) == ("unknown", [2, 3])
    assert [finding.kind for finding in verdict.findings] == ["mismatch", "missing_ranks"]


def test_a_host_that_ran_ahead_of_its_gpu_is_blamed_for_the_first_mismatch_not_for_where_it_blocked():
    later = [Op("all_reduce", A, 30, 8), Op("broadcast", A, 31, 2, root=0)] * 20
    programs = [[Op("all_reduce", A, 10, 4), *later], [Op("all_gather", A, 20, 4), *later[1:]]]
    recording = Simulation(programs, on_device=True).finish()
    for trace in recording.attempt.traces.values():
        trace.heartbeat.whereabouts = Site((Frame("train.py", 40, "main", "loss.item()", True),))

    verdict = judge(recording)

    assert (verdict.outcome, verdict.backend) == ("deadlock", "nccl")
    assert {place.line for place in verdict.findings[0].places[:2]} == {10, 20}
    assert "ran ahead of its GPU, as far as train.py:40" in str(verdict)


def test_on_several_streams_the_order_of_two_groups_proves_nothing():
    recording = Simulation(crossed(), on_device=True).finish()
    assert judge(recording).outcome == "deadlock"

    recording.attempt.traces[0].calls["stream"][1] += 1

    assert judge(recording).outcome == "unknown"


@pytest.mark.parametrize(("waits_between", "outcome"), [(True, "deadlock"), (False, "completed")])
def test_asynchronous_collectives_may_come_in_either_order_unless_the_stream_waits_between(waits_between, outcome):
    first, second = (Op("all_reduce", each, 1, waits=False) for each in (A, B))
    between = [Op("wait")] if waits_between else []
    programs = [[first, *between, second, Op("wait")], [second, *between, first, Op("wait")]]

    assert judge(Simulation(programs, on_device=True).finish()).outcome == outcome


def test_a_batch_that_misses_a_peer_is_blamed_for_that_member():
    everyone = world(3, backend="nccl")
    programs = [
        [Op("send", everyone, 1, peer=(rank + 1) % 3), Op("recv", everyone, 2, peer=source, joins_batch=True)]
        for rank, source in enumerate([1, 0, 1])
    ]

    verdict = judge(Simulation(programs).finish())

    assert verdict.outcome == "deadlock"
    assert "rank 0 is receiving from rank 1" in verdict.findings[0].headline


def test_a_batch_that_waits_for_a_slow_peer_is_a_stall_that_names_it():
    everyone = world(3, backend="nccl")
    batch = [Op("send", everyone, 1, peer=2), Op("recv", everyone, 2, peer=1, joins_batch=True)]
    recording = Simulation([batch, [], [Op("recv", everyone, 3, peer=0)]]).finish()
    end(recording.traces[1], flags=0)
    recording.launches[0].stopped = Outcome.STALLED

    assert judge(recording).findings[0].ranks == [1]


def test_the_two_backends_of_one_group_each_have_their_own_order():
    on_cpu, on_gpu = Op("all_reduce", A, 1, 4), Op("all_reduce", world(2, backend="nccl"), 2, 8)

    assert judge(Simulation([[on_cpu, on_gpu], [on_gpu, on_cpu]]).finish()).ok

    verdict = judge(Simulation([[on_cpu, on_gpu], [on_gpu, Op("item"), on_cpu]]).finish())
    assert verdict.outcome == "deadlock"
    assert "on gloo while rank 1 is calling all_reduce on nccl" in verdict.findings[0].headline


def test_ranks_are_named_in_spans():
    assert [name_ranks(each) for each in ([3], [0, 1], [5, 0, 1, 2])] == ["rank 3", "ranks 0, 1", "ranks 0-2, 5"]
