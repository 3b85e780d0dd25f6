"""Values that stock Lightning gets wrong, or cannot reduce at all."""

import math

import pytest
import torch

from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks, run_ranks


def shown_after(step, validation=None, train=1):
    model = toys.Toy(**{"validation_step" if validation else "training_step": step})
    return toys.floats(toys.fit(model, train, validation and validation()).callback_metrics)


def one_batch():
    return toys.batches(1)


def eight_rows(module):
    rows = torch.arange(1.0, 9.0)[module.global_rank :: 3]
    module.log("mean", rows.mean(), batch_size=len(rows), sync_dist=True)


def test_eight_rows_over_three_ranks_count_as_eight():
    assert run_ranks(3, shown_after, eight_rows, one_batch) == [{"mean": 4.5}] * 3


def nan_on_rank_one(module):
    for reduce in ("mean", "sum", "min", "max"):
        for name, value in (("bad", math.nan if module.global_rank == 1 else 1.0), ("good", 2.0)):
            module.log(f"{name}/{reduce}", value, on_epoch=True, reduce_fx=reduce, sync_dist=True)


def test_a_nan_reaches_its_own_key_under_every_reduction_and_no_other():
    for shown in run_ranks(3, shown_after, nan_on_rank_one):
        assert len(shown) == 24
        assert all(math.isnan(value) == name.startswith("bad") for name, value in shown.items())


def tenth(module):
    for _ in range(50_000):
        module.log("x", 0.1, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)


def test_a_long_epoch_does_not_drift():
    assert run_ranks(2, shown_after, tenth) == [{"x": pytest.approx(0.1, rel=1e-7)}] * 2


def wide_on_rank_one(module):
    value = torch.tensor(1 + 2.0**-40, dtype=torch.float64) if module.global_rank else torch.tensor(1.0)
    module.log("x", value, on_epoch=True, sync_dist=True)


def test_a_value_is_float64_on_every_rank_if_it_is_on_any():
    right = dict.fromkeys(["x", "x_step", "x_epoch"], 1 + 2.0**-41)
    assert run_ranks(2, shown_after, wide_on_rank_one) == [right] * 2


class TakesTurns(toys.Toy):
    def __init__(self):
        super().__init__(on_after_backward=lambda module: module.log("between", 0.0))
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.log("before", 1.0 + 2 * batch_idx, on_step=False, on_epoch=True)
        self.manual_backward(self.net(batch).sum())
        self.log("after", 0.0)


def mean_of_key_logged_before_backward():
    return float(toys.fit(TakesTurns()).callback_metrics["before"])


def test_the_first_batch_counts_when_two_hooks_take_turns():
    assert run_ranks(1, mean_of_key_logged_before_backward) == [2.0]


def within_own_group():
    torch.distributed.init_process_group("gloo", rank=toys.rank(), world_size=toys.size())
    groups = [torch.distributed.new_group(ranks) for ranks in ([0, 2], [1, 3])]

    def step(module):
        group, reduce = groups[module.global_rank % 2], ("mean", "max")[module.global_rank % 2]
        module.log("x", float(module.global_rank), reduce_fx=reduce, sync_dist=True, sync_dist_group=group)
        module.read("x")

    model = toys.Toy(training_step=step)
    return toys.floats(toys.fit(model, 1).callback_metrics), model.seen


def test_separate_groups_share_a_name_but_not_a_value():
    assert run_on_new_ranks(4, within_own_group) == [({"x": 1.0}, [1.0]), ({"x": 3.0}, [3.0])] * 2


def one_name_in_two_hooks():
    def logs(value, first_rank):
        return lambda m: (m.batch_idx or m.global_rank == first_rank) and m.log("x", value, sync_dist=True)

    model = toys.Toy(training_step=logs(1.0, 0), on_after_backward=logs(2.0, 1))
    return toys.floats(toys.fit(model).callback_metrics)


def test_ranks_show_the_same_one_of_two_hooks_that_log_a_name():
    assert run_ranks(2, one_name_in_two_hooks) == [{"x": 2.0}] * 2


def error_of_a_dict():
    return toys.error_of(toys.fit, toys.Toy(training_step=lambda module: module.log("x", {"a": 1.0})))


@pytest.mark.skipif(not toys.LEGACY, reason="later versions reject it themselves")
def test_a_dict_value_on_lightning_1_is_refused():
    kind, message = run_ranks(1, error_of_a_dict)[0]
    assert kind == "SafeLoggingError"
    assert "log_dict" in message
