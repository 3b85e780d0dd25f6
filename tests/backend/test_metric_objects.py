"""Logged torchmetrics objects. Each rank's mean absolute error is 1 + 2 * rank unless a test says otherwise."""

import pytest
import pytorch_lightning as pl
import torch
from torchmetrics import CatMetric, MeanAbsoluteError, MetricCollection, SumMetric

from tests.backend import toys
from tests.backend.ranks import run_ranks


class Median(CatMetric):
    """Has a list for its state, and raises when empty."""

    def compute(self):
        return torch.cat(self.value if isinstance(self.value, list) else [self.value]).quantile(0.5)


class TwiceTheSum(SumMetric):
    def compute(self):
        return 2 * super().compute()


def update(module, error=None):
    error = 1.0 + 2 * module.global_rank if error is None else error
    module.error.update(torch.tensor([error]), torch.zeros(1))


def update_and_log(module):
    update(module)
    module.log("error", module.error, on_step=False, on_epoch=True)


def shown(hooks, make=MeanAbsoluteError, validation=None):
    model = toys.Toy(**hooks)
    model.error = make()
    trainer = toys.fit(model, 2, validation and validation(), max_epochs=2, timeout=10)
    return toys.floats(trainer.callback_metrics), model.seen


def reset(module):
    module.error.reset()


def test_the_result_survives_a_reset():
    hooks = {"training_step": update_and_log, "on_train_epoch_end": reset}
    assert run_ranks(2, shown, hooks) == [({"error": 2.0}, [])] * 2


def update_on_rank_one(module):
    if module.global_rank == 1:
        update(module, 12.0)


def test_an_update_on_any_rank_makes_the_result_stale():
    hooks = {"training_step": update_and_log, "on_train_epoch_end": update_on_rank_one}
    assert run_ranks(2, shown, hooks) == [({"error": 4.0}, [])] * 2


def log_on_rank_zero(module):
    update(module, 1.0 + 2 * module.global_rank + 10 * module.current_epoch)
    if module.global_rank == 0:
        module.log("error", module.error, on_step=False, on_epoch=True)


def test_a_syncing_metric_that_one_rank_logs_is_computed_and_reset_on_all():
    assert run_ranks(2, shown, {"training_step": log_on_rank_zero}) == [({"error": 12.0}, [])] * 2


def unsynced():
    return MeanAbsoluteError(sync_on_compute=False)


@toys.needs_lightning_2
def test_a_metric_that_does_not_sync_stays_where_it_was_logged():
    assert run_ranks(2, shown, {"training_step": log_on_rank_zero}, unsynced) == [({"error": 11.0}, []), ({}, [])]


def log_then_reset(module):
    module.log("error", module.error)
    module.error.reset()


def log_on_rank_zero_then_reset(module):
    if module.global_rank == 0:
        module.log("error", module.error, rank_zero_only=True)
    module.error.reset()


@pytest.mark.parametrize(
    ("size", "script", "right"), [(1, log_then_reset, 1), (2, log_then_reset, 2), (2, log_on_rank_zero_then_reset, 2)]
)
def test_a_reset_just_after_the_log_loses_nothing(size, script, right):
    hooks = {"training_step": update, "on_train_epoch_end": script}
    assert run_ranks(size, shown, hooks) == [({"error": right}, [])] * size


def collect(module):
    module.error.update(torch.tensor([1.0, 2.0 + 5 * module.global_rank][: 1 + module.global_rank]))


def log_and_read_on_rank_zero(module):
    module.log("error", module.error)
    if module.global_rank == 0:
        module.read("error")
    module.trainer.strategy.barrier()


@pytest.mark.parametrize(("step", "make", "right"), [(update, MeanAbsoluteError, 2.0), (collect, Median, 1.0)])
def test_one_rank_can_read_a_metric_just_after_logging_it(step, make, right):
    hooks = {"training_step": step, "on_train_epoch_end": log_and_read_on_rank_zero}
    assert run_ranks(2, shown, hooks, make) == [({"error": right}, [right] * 2), ({"error": right}, [])]


def log_only(module):
    module.log("error", module.error, on_step=False, on_epoch=True)


def collect_and_read(module):
    module.error.update(torch.tensor([1.0 + 2 * module.global_rank]))
    module.read("error")


@pytest.mark.parametrize(("size", "right"), [(1, 1.0), (2, 2.0)])
def test_a_metric_first_updated_at_epoch_end_is_not_computed_while_empty(size, right):
    hooks = {"training_step": log_only, "on_train_epoch_end": collect_and_read}
    assert run_ranks(size, shown, hooks, Median) == [({"error": right}, [right] * 2)] * size


def collection():
    return MetricCollection({"sum": SumMetric(), "twice": TwiceTheSum()})


def log_collection(module):
    module.error.update(1.0 + module.global_rank + module.current_epoch)
    module.log_dict(module.error, on_step=False, on_epoch=True)


def read_and_reset(module):
    module.read("twice")
    module.error.reset()


@toys.needs_lightning_2
def test_a_collection_with_a_compute_group():
    hooks = {"training_step": log_collection, "on_train_epoch_end": read_and_reset}
    assert run_ranks(2, shown, hooks, collection) == [({"sum": 10.0, "twice": 20.0}, [12.0, 20.0])] * 2


def log_for_each_dataloader(module):
    module.error.update(1.0 + 10 * module.dataloader_idx)
    module.log("error", module.error)


def first_empty_on_rank_one():
    return [toys.streamed(1 - toys.rank()), toys.streamed(1)]


def test_a_metric_shared_by_dataloaders_is_computed_as_of_the_end_of_each():
    results = run_ranks(2, shown, {"validation_step": log_for_each_dataloader}, SumMetric, first_empty_on_rank_one)
    assert results == [({"error/dataloader_idx_0": 1.0, "error/dataloader_idx_1": 23.0}, [])] * 2


def with_metric_on_rank_zero_only():
    model = toys.Toy(training_step=lambda module: module.global_rank or update_and_log(module))
    if toys.rank() == 0:
        model.error = MeanAbsoluteError()
    return toys.error_of(toys.fit, model)


def test_a_syncing_metric_that_a_rank_lacks_is_an_error_on_every_rank():
    first, second = run_ranks(2, with_metric_on_rank_zero_only)
    assert first == second
    assert first[0] == "SafeLoggingError"
    assert "'error' on rank 1" in first[1]


def after_an_interrupted_epoch():
    def step(module):
        update(module, 1.0 if module.seen else 100.0)
        module.log("error", module.error, on_step=False, on_epoch=True)
        if not module.seen:
            module.seen.append("raised")
            raise ValueError

    model, trainer = toys.Toy(training_step=step), toys.trainer(limit_val_batches=0)
    model.error = MeanAbsoluteError()
    toys.error_of(trainer.fit, model, toys.batches(3))
    trainer.fit(model, toys.batches(3))
    return toys.floats(trainer.callback_metrics)


@toys.needs_lightning_2
def test_the_next_fit_does_not_inherit_the_updates_of_an_interrupted_one():
    assert run_ranks(1, after_an_interrupted_epoch) == [{"error": 1.0}]


class UpdatesTooLate(pl.Callback):
    def on_validation_end(self, trainer, module):
        if trainer.is_global_zero:
            update(module, 100.0)
            module.read("error")
        trainer.strategy.barrier()


def read_after_a_late_update():
    model = toys.Toy(validation_step=update_and_log)
    model.error = MeanAbsoluteError()
    toys.trainer(callbacks=[UpdatesTooLate()], timeout=10).validate(model, toys.batches(1), verbose=False)
    return model.seen


@pytest.mark.parametrize("size", [1, 2])
def test_the_result_is_final_once_the_epoch_end_hooks_are_over(size):
    assert run_ranks(size, read_after_a_late_update)[0] == [size]
