"""Programs that are rare but legal. They share one launch."""

import gc
import os
import time

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics

from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks

pytestmark = toys.needs_lightning_2


def with_and_without_suffix():
    def step(module):
        value = float(module.global_rank + 10 * module.dataloader_idx)
        module.log("x", value, reduce_fx="sum", sync_dist=True)
        if module.dataloader_idx == 0:
            module.log("x", value, reduce_fx="sum", sync_dist=True, add_dataloader_idx=False)

    fitted = toys.fit(toys.Toy(validation_step=step), 1, [toys.batches(2), toys.batches(2)])
    return toys.floats(fitted.callback_metrics)


def second_trainer_in_a_hook():
    class Validates(pl.Callback):
        def on_validation_end(self, trainer, module):
            module.seen += toys.trainer(fixed=False, devices=1).validate(module, toys.batches(3), verbose=False)
            module.trainer = trainer

    model = toys.Toy(validation_step=lambda module: module.log("x", 1.0, reduce_fx="sum"))
    fitted = toys.fit(model, 1, toys.batches(2), callbacks=[Validates()], devices=1)
    return model.seen, toys.floats(fitted.callback_metrics)


class Collected(torchmetrics.Metric):
    """The column sums of its rows, weighted by their labels."""

    def __init__(self, reduction):
        super().__init__()
        self.add_state("rows", [], dist_reduce_fx=reduction)
        self.add_state("labels", [], dist_reduce_fx=reduction)

    def update(self, rows, labels):
        self.rows.append(rows)
        self.labels.append(labels)

    def compute(self):
        rows, labels = (torch.cat(state) if isinstance(state, list) else state for state in (self.rows, self.labels))
        return (rows.sum(1) * labels).sum()


def collected(reduction, batches):
    def step(module):
        module.metric.update(torch.ones(2, 3), torch.tensor([1, 2]))
        module.log("x", module.metric)

    model = toys.Toy(validation_step=step)
    model.metric = Collected(reduction)
    fitted = toys.fit(model, 1, toys.batches(batches[toys.rank()]), max_epochs=2, timeout=10)
    return float(fitted.callback_metrics["x"])


def list_states_with_an_empty_rank():
    return collected("cat", (2, 0)), collected("cat", (0, 1)), collected(None, (2, 0))


def list_states_of_unequal_length():
    return collected("cat", (3, 1)), collected(None, (3, 1))


def state_shaped_by_its_first_update():
    def step(module):
        module.metric.update(torch.tensor([[0.0, 1.0], [2.0, 1.0]]), torch.tensor([[0.0, 0.0], [2.0, 2.0]]))
        module.log("x", module.metric)

    model = toys.Toy(validation_step=step)
    model.metric = torchmetrics.ExplainedVariance()
    return float(toys.fit(model, 1, toys.batches(toys.rank()), timeout=10).callback_metrics["x"])


def read_of_a_large_metric():
    def end(module):
        module.metric.update(torch.full((2**20, 3), 1 + 2.0**-10), torch.ones(2**20, dtype=torch.int8))
        module.log("x", module.metric)
        if module.global_rank == 0:
            module.read("x")

    model = toys.Toy(on_train_epoch_end=end)
    model.metric = Collected("cat")
    toys.fit(model, 1, timeout=10)
    return model.seen


def checkpoint_in_mid_epoch_with_an_empty_rank():
    model = toys.Toy(validation_step=lambda module: module.log("x", -1.0 * module.global_step, sync_dist=True))
    checkpoint = pl.callbacks.ModelCheckpoint("mid_epoch", monitor="x")
    toys.fit(model, 4, toys.batches(1 - toys.rank()), callbacks=[checkpoint], val_check_interval=3, timeout=10)
    return float(checkpoint.best_model_score), os.path.basename(checkpoint.best_model_path)


def validation_by_the_clock_with_an_empty_rank():
    if not hasattr(toys.trainer(), "_val_check_time_interval"):
        return None

    def step(module):
        if module.batch_idx == 0:
            module.trainer._last_val_time = time.monotonic() - 1000

    model = toys.Toy(training_step=step, validation_step=lambda module: module.seen.append(module.global_step))
    toys.fit(model, 4, toys.batches(1 - toys.rank()), val_check_interval={"seconds": 500})
    return model.seen


def files_left_open_by_three_fits():
    def count_after_a_fit():
        toys.fit(toys.Toy(), 1)
        torch.distributed.barrier()
        return len(os.listdir("/dev/fd"))

    gc.disable()
    try:
        counts = [count_after_a_fit() for _ in range(4)]
    finally:
        gc.enable()
    return counts[-1] - counts[0]


PROGRAMS = [
    with_and_without_suffix,
    second_trainer_in_a_hook,
    list_states_with_an_empty_rank,
    list_states_of_unequal_length,
    state_shaped_by_its_first_update,
    read_of_a_large_metric,
    checkpoint_in_mid_epoch_with_an_empty_rank,
    validation_by_the_clock_with_an_empty_rank,
    files_left_open_by_three_fits,
]


def run_all():
    return [program() for program in PROGRAMS]


@pytest.fixture(scope="module")
def results():
    """By program, what each rank returned."""
    return dict(zip(PROGRAMS, map(list, zip(*run_on_new_ranks(2, run_all), strict=True)), strict=True))


def test_a_name_may_be_logged_with_and_without_the_dataloader_suffix(results):
    assert results[with_and_without_suffix] == [{"x": 2.0, "x/dataloader_idx_0": 2.0, "x/dataloader_idx_1": 42.0}] * 2


def test_another_trainer_gets_the_values_that_the_module_logs_for_it(results):
    assert results[second_trainer_in_a_hook] == [([{"x": 3.0}], {"x": 2.0})] * 2


def test_a_metric_that_keeps_lists_allows_a_rank_with_no_batches(results):
    assert results[list_states_with_an_empty_rank] == [(18.0, 9.0, 18.0)] * 2


def test_a_metric_that_keeps_lists_allows_unequal_numbers_of_batches(results):
    assert results[list_states_of_unequal_length] == [(36.0, 36.0)] * 2


def test_a_metric_whose_state_grows_a_dimension_allows_a_rank_with_no_batches(results):
    assert results[state_shaped_by_its_first_update] == [0.5] * 2


def test_a_metric_may_be_larger_than_a_value_in_the_store(results):
    assert results[read_of_a_large_metric] == [[pytest.approx(6 * (2**20 + 2**10))], []]


def test_a_rank_with_no_batches_saves_checkpoints_when_the_others_do(results):
    assert results[checkpoint_in_mid_epoch_with_an_empty_rank] == [(-3.0, "epoch=0-step=3.ckpt")] * 2


def test_a_rank_with_no_batches_restarts_its_validation_clock(results):
    assert results[validation_by_the_clock_with_an_empty_rank] in ([[1], []], [None, None])


def test_a_finished_fit_does_not_leave_its_connections_to_the_garbage_collector(results):
    # Rank 0 holds the store, which closes its ends in its own time.
    assert results[files_left_open_by_three_fits][1] < 3
