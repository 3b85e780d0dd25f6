"""The views on traces that make no sense: a broken job can leave anything."""

import random

import pytest

from kit.format.records import State
from kit.model.collective import Communicator, Failure, Site
from kit.notebook.explorer import Explorer
from kit.verdict.verdict import Mark
from kit.view.perfetto import write_chrome_trace
from kit.view.report.report import write_report
from kit.view.timeline.timeline import Timeline
from tests.support.view_builder import GRADIENTS, METRIC, Job, finding, logged, own

OPS = ("all_reduce", "barrier", "send", "recv", "read", "meeting", "new_group")
SITES = (Site(), GRADIENTS, METRIC, logged("a/b"), logged("k" * 400), own(3), Site(meeting="end"))
STATES = (*[State.DONE] * 12, State.WAITING, State.OUTSTANDING, State.FAILED, State.WITHDRAWN)


def random_run(seed):
    choose = random.Random(seed)
    world = choose.choice([1, 2, 3, 6, 12])
    job = Job(world)
    subsets = [sorted(choose.sample(range(world), choose.randint(1, world))) for _ in range(3)]
    groups = [job.world, *(Communicator(str(number), tuple(ranks)) for number, ranks in enumerate(subsets, 1))]
    for step in range(choose.choice([0, 1, 5, 60])):
        op, group = choose.choice(OPS), choose.choice(groups)
        job.step(step // 4, epoch=step // 30, done=choose.random() < 0.1)
        ranks = [rank for rank in group.ranks if choose.random() < 0.9]
        peer = choose.choice([None, *range(world)]) if op in ("send", "recv") else None
        took = choose.choice([None, 0, 0.5, 9])
        job.issue(op, choose.choice(SITES), ranks, group, choose.choice(STATES), took, peer=peer)
    for trace in job.traces.values():
        trace.exit.failure = choose.choice(
            [None, None, Failure("ValueError", "x\ny"), Failure("Error", from_peer=True)]
        )
        trace.heartbeat.whereabouts, trace.exit.status = choose.choice(SITES), choose.choice([None, 0, 1, -9])
        trace.incomplete, trace.dropped_calls = choose.choice([("", 0)] * 5 + [("disk full", 0), ("", 7)])
    marks = [Mark(rank, choose.randint(0, 20), role) for rank in range(world) for role in ("parted", "blocked")]
    fault = finding(marks=choose.sample(marks, choose.randint(0, len(marks))), keys=["a/b"], ranks=[world - 1])
    run = job.run(choose.choice([None, fault, fault]), choose.choice(["completed", "deadlock", "crashed"]))
    if choose.random() < 0.2:
        del job.traces[0]
    return run


@pytest.mark.parametrize("seed", range(8))
def test_every_view_copes(seed, tmp_path):
    run, other = random_run(seed), random_run(seed + 1000)

    assert "<h2 id=" in write_report([run], tmp_path / "report.html").read_text()
    assert Timeline(run, axis="time", around=other).figure.axes[0].texts
    assert write_chrome_trace(run.recording, tmp_path / "trace.json").read_text().endswith("]}\n")
    widget = Explorer(run)
    for place in range(widget._slider.max):
        widget._slider.value = place + 1
        assert widget._count.value
        assert widget._list.value in (place, None)
