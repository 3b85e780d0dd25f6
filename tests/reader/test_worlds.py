"""Which traces belong to one world."""

from pathlib import Path

from kit.format.entries import Process
from kit.model.trace import Exit, Heartbeat, Trace
from kit.reader.worlds import split_attempts


def trace(name, rank, started, ended=0, launch="a", rendezvous=""):
    process = Process(rank, 2, pid=started, launch=launch, started=started, rendezvous=rendezvous)
    return Trace(process, heartbeat=Heartbeat(ended or 99), exit=Exit(time=ended), path=Path(name))


def worlds(*traces, **restarts):
    return ["".join(each.name for each in attempt.traces.values()) for attempt in split_attempts(traces, restarts)]


def test_no_traces():
    assert worlds() == []


def test_worlds_that_start_in_turns_are_told_apart_by_their_rendezvous():
    turns = [("a", 0, "x"), ("B", 1, "y"), ("A", 0, "y"), ("b", 1, "x")]

    assert worlds(*(trace(name, rank, at, rendezvous=token) for at, (name, rank, token) in enumerate(turns))) == [
        "ab",
        "AB",
    ]


def test_without_that_nothing_is_proven_about_them():
    traces = [trace("a", 0, 1), trace("B", 1, 2), trace("A", 0, 3), trace("b", 1, 4)]

    assert not any(attempt.complete for attempt in split_attempts(traces, {}))


def test_a_rank_that_comes_round_after_its_end_begins_a_new_attempt():
    traces = [trace("a", 0, 1, ended=3), trace("b", 1, 2, ended=3), trace("B", 1, 4), trace("A", 0, 5)]

    assert worlds(*traces) == ["ab", "AB"]
    assert not any(each.incomplete for each in traces)


def test_a_requeued_job_does_not_join_the_nodes_of_its_earlier_start():
    traces = [
        trace("a", 0, 1, launch="w"),
        trace("B", 1, 2, launch="z"),
        trace("A", 0, 3, launch="y"),
        trace("b", 1, 4, launch="x"),
    ]

    assert worlds(*traces, y=1, z=1) == ["ab", "AB"]
