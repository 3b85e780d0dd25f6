"""The audit's arithmetic, on values written out by hand."""

import math

import numpy as np
import pytest

from kit.diagnose.audit import logged_values
from kit.format.entries import Process
from kit.format.moment import Stage
from kit.format.records import ValueKind
from kit.model.recording import Attempt
from kit.model.trace import VALUE_DTYPE, Key, Trace

MOMENT = (1, Stage.TRAIN, 0, 0, 0, 1, 0)


def epoch_value(totals, rows, reported, calls=1, **key):
    traces = {}
    for rank, (total, weight) in enumerate(zip(totals, rows, strict=True)):
        records = [
            (ValueKind.LOGGED, *MOMENT, 0, calls, 1, 0.0, 0.0, total, weight, abs(total)),
            (ValueKind.REPORTED_EPOCH, *MOMENT, 0, 0, 2, reported, 0.0, 0.0, 0.0, 0.0),
        ]
        keys = [Key("loss", "training_step", on_epoch=True, synced=True, **key)]
        traces[rank] = Trace(Process(rank, len(totals)), values=np.array(records, VALUE_DTYPE), keys=keys)
    (value,) = logged_values(Attempt(traces))
    return value


def test_no_values():
    assert logged_values(Attempt({0: Trace(Process(0, 1))})) == []


def test_an_epoch_mean_is_weighted_by_rows():
    value = epoch_value([12.0, 15.0, 9.0], [3, 3, 2], reported=6.0)

    assert (value.expected, value.wrong_on) == (4.5, [0, 1, 2])


@pytest.mark.parametrize(("reduce", "right"), [("sum", 7.0), ("min", 3.0), ("max", 4.0)])
def test_other_reductions(reduce, right):
    value = epoch_value([3.0, 4.0], [1, 1], reported=right, reduce=reduce)

    assert (value.expected, value.wrong_on) == (right, [])


def test_the_drift_of_a_long_float32_sum_is_no_finding_but_the_same_error_in_a_short_one_is():
    steps = 50_000
    drifted = float(np.cumsum(np.full(steps, 0.1, np.float32))[-1]) / steps
    assert abs(drifted / 0.1 - 1) > 1e-4

    assert epoch_value([0.1 * steps] * 2, [steps] * 2, drifted, calls=steps).wrong_on == []
    assert epoch_value([1.0] * 2, [10] * 2, drifted, calls=10).wrong_on == [0, 1]


def test_the_tolerance_follows_the_dtype():
    assert epoch_value([1.0] * 2, [1] * 2, 1.004, dtype="bfloat16").wrong_on == []
    assert epoch_value([1.0] * 2, [1] * 2, 1 + 1e-9, dtype="float64").wrong_on == [0, 1]


@pytest.mark.parametrize("reported", [math.inf, -math.inf, math.nan, 1.0])
@pytest.mark.parametrize("given", [math.inf, -math.inf, math.nan, 1.0])
def test_inf_minus_inf_and_nan_each_agree_only_with_themselves(given, reported):
    value = epoch_value([given, 1.0], [1, 1], reported)

    assert value.wrong_on == ([] if str(given) == str(reported) else [0, 1])


def test_a_value_whose_batch_size_could_not_be_read_is_not_judged():
    assert epoch_value([float("nan")] * 2, [float("nan")] * 2, 1.0).expected is None


@pytest.mark.parametrize(("oldest_epoch", "expected"), [(1, None), (0, 1.0)])
def test_a_rank_whose_ring_wrapped_within_the_epoch_may_have_logged_more(oldest_epoch, expected):
    def record(kind, key, epoch, time):
        return kind, 1, Stage.TRAIN, 0, 0, epoch, 1, 0, key, 1, time, 3.0, 0.0, 1.0, 1.0, 1.0

    keys = [Key("rare", "training_step", on_epoch=True, synced=True), Key("other", "training_step")]
    filler, report = [record(ValueKind.LOGGED, 1, oldest_epoch, 1)] * 4, record(ValueKind.REPORTED_EPOCH, 0, 1, 9)
    rings = [*filler, record(ValueKind.LOGGED, 0, 1, 8), report], [*filler, report]
    traces = {
        rank: Trace(Process(rank, 2), values=np.array(ring, VALUE_DTYPE), keys=keys, dropped_values=500)
        for rank, ring in enumerate(rings)
    }

    assert [value.expected for value in logged_values(Attempt(traces))] == [expected]
