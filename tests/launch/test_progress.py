"""A rank's line of progress names the collective that a verdict would."""

import pytest

from kit.diagnose.evidence import Evidence
from kit.launch.display.progress import Activity, RankProgress
from tests.support.synthetic import Op, Simulation, world

WORLD = world(2)


@pytest.mark.parametrize(
    ("program", "on_device"),
    [
        ([Op("all_reduce", WORLD)], False),
        ([Op("all_reduce", WORLD), Op("all_gather", WORLD), Op("item")], True),
        ([Op("all_reduce", WORLD, waits=False), Op("synchronize")], True),
    ],
    ids=["host", "stream", "synchronize"],
)
def test_a_blocked_rank_is_shown_in_the_collective_of_the_wait_graph(program, on_device):
    attempt = Simulation([program, []], on_device).finish().attempt

    blocked, left = map(RankProgress.of, attempt.traces.values())

    assert blocked.waiting_in == Evidence(attempt).waits.of(0).op == "all_reduce"
    assert (blocked.state, left.state) == (Activity.WAITING, Activity.ENDED)
