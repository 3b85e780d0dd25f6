"""Ops that only copy need equal bytes. Those that compute need equal dtypes too."""

from dataclasses import replace

import pytest

from kit.diagnose.judge import judge
from kit.format.records import State
from tests.support.synthetic import Op, Simulation, end, world


def begun(op, first, second, late=True, on_device=False, **site):
    """Ranks 0 and 1 pass these dtypes and counts. With `late` they wait for rank 2, which is still at work."""
    everyone = world(3 if late else 2)
    programs = [[Op(op, everyone, 1, **site)]] * 2 + [[]] * late
    recording = Simulation(programs, on_device).finish()
    for trace, (dtype, count) in zip(recording.traces, (first, second), strict=False):
        shares = (count,) * len(everyone.ranks) if op == "all_to_all" else ()
        trace.signatures[0] = replace(trace.signatures[0], dtype=dtype, sends=shares, receives=shares)
        trace.calls["elements"][0] = count
        assert (trace.calls["state"][0] == State.WAITING) == late
    if late:
        end(recording.traces[2], flags=0)
    return judge(recording)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("op", ["broadcast", "all_gather", "gather", "scatter", "all_to_all"])
def test_a_copy_needs_only_equal_bytes(op, on_device):
    for other in (("uint8", 16), ("bool", 16), ("float8_e4m3fn", 16), ("bfloat16", 8), ("int32", 4), ("complex64", 2)):
        assert begun(op, ("float32", 4), other, on_device=on_device).findings == []
        assert begun(op, ("float32", 4), other, late=False, on_device=on_device).ok
    assert begun(op, ("float32", 4), ("uint8", 4), on_device=on_device).outcome == "deadlock"


@pytest.mark.parametrize("op", ["all_reduce", "reduce", "reduce_scatter"])
def test_a_reduction_needs_equal_dtypes(op):
    assert begun(op, ("float32", 4), ("int32", 4)).outcome == "deadlock"


def test_a_logged_value_that_is_read_as_another_dtype_is_garbled_but_holds_nobody_up():
    assert begun("all_gather", ("float32", 4), ("int32", 4), key="x").findings == []

    (finding,) = begun("all_gather", ("float32", 4), ("int32", 4), late=False, key="x").findings

    assert finding.kind == "mismatch"
    assert "2 float32 elements on rank 0, but 2 int32 elements on rank 1" in finding.headline
