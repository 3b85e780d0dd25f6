"""A read just after a log gives the global value, whichever ranks read."""

import os
import time

import pytest
import pytorch_lightning as pl
import torch

from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks, run_ranks


def seen_by(hook, script, validation=None, train=1):
    model = toys.Toy(**{hook: script})
    toys.fit(model, train, validation and validation(), timeout=10)
    return model.seen


def read_then_barrier(module):
    if module.global_rank == 1:
        time.sleep(0.1)
    module.log("x", 1.0 + 2 * module.global_rank, sync_dist=True)
    if module.global_rank == 0:
        module.read("x")
    module.trainer.strategy.barrier()


def read_after_each_of_two_logs(module):
    for value in (1.0, 11.0):
        module.log("x", value + 2 * module.global_rank, sync_dist=True)
        if module.global_rank == 0:
            module.read("x")


def key_of_the_reader_only(module):
    if module.global_rank == 0:
        module.log("x", 5.0, sync_dist=True)
        module.read("x")


def each_reads_its_own_key(module):
    module.log(f"x{module.global_rank}", 5.0 + module.global_rank, sync_dist=True)
    module.read(f"x{module.global_rank}")
    module.trainer.strategy.barrier()


def readers_take_turns(module):
    """Rank 0 asks for the second key while rank 1 is still reading the first."""
    for reader, name in ((1, "first"), (0, "second")):
        module.log(name, 1.0 + 2 * module.global_rank, sync_dist=True)
        if module.global_rank == reader:
            module.read(name)


@pytest.mark.parametrize("hook", ["training_step", "on_after_backward", "on_train_epoch_end"])
@pytest.mark.parametrize(
    ("script", "right"),
    [
        (read_then_barrier, [[2.0], []]),
        (key_of_the_reader_only, [[5.0], []]),
        (each_reads_its_own_key, [[5.0], [6.0]]),
        (readers_take_turns, [[2.0], [2.0]]),
    ],
)
def test_a_read_in_the_hook_that_logged(hook, script, right):
    assert run_ranks(2, seen_by, hook, script) == right


@pytest.mark.parametrize(("hook", "right"), [("training_step", [2.0, 12.0]), ("on_train_epoch_end", [2.0, 7.0])])
def test_a_read_between_two_logs_pairs_the_calls_in_order(hook, right):
    assert run_ranks(2, seen_by, hook, read_after_each_of_two_logs)[0] == right


def seen_with_a_file_store():
    address = f"file://{os.getcwd()}/store"
    torch.distributed.init_process_group("gloo", init_method=address, rank=toys.rank(), world_size=2)
    return seen_by("training_step", read_then_barrier, train=2)


@toys.needs_lightning_2
def test_a_read_in_a_job_that_met_through_a_file():
    assert run_on_new_ranks(2, seen_with_a_file_store) == [[2.0, 2.0], []]


def uneven_logs_then_all_read(module):
    for value in ([1.0], [2.0, 6.0], [3.0, 4.0, 8.0])[module.global_rank]:
        module.log("x", value, sync_dist=True)
    module.read("x")
    module.trainer.strategy.barrier()


def test_an_epoch_read_covers_ranks_that_logged_the_key_more_often():
    assert run_ranks(3, seen_by, "on_train_epoch_end", uneven_logs_then_all_read) == [[4.0]] * 3


def read_in_evaluation_step(module):
    module.log("x", 10.0 * module.global_rank + module.batch_idx, on_step=True, on_epoch=False, sync_dist=True)
    if module.global_rank == 0:
        time.sleep(0.05)
        module.read("x", "logged_metrics")


def one_more_on_rank_zero():
    return toys.streamed(3 - toys.rank())


def test_an_evaluation_step_read_pairs_by_batch_though_the_other_rank_is_ahead():
    assert run_ranks(2, seen_by, "validation_step", read_in_evaluation_step, one_more_on_rank_zero)[0] == [5, 6, 2]


class Manual(toys.Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        key_of_the_reader_only(self)
        self.manual_backward(self.net(batch).sum())


def seen_with_manual_backward():
    model = Manual()
    toys.fit(model, timeout=10)
    return model.seen


def test_a_rank_that_waits_in_backward_inside_the_hook_answers():
    assert run_ranks(2, seen_with_manual_backward)[0] == [5.0, 5.0]


class LogsOnRankZero(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            self.log("x", 5.0, sync_dist=True, prog_bar=True)


class ReadsThenWaits(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.read("x")
        trainer.strategy.barrier()


def seen_in_later_hooks():
    model = toys.Toy(on_train_epoch_end=lambda module: module.read("x"))
    toys.fit(model, callbacks=[LogsOnRankZero(), ReadsThenWaits()], enable_progress_bar=True, timeout=10)
    return model.seen


def test_a_key_from_one_callback_reaches_its_rank_at_once_and_the_others_at_the_next_meeting():
    assert run_ranks(2, seen_in_later_hooks) == [[5.0, 5.0], [None, 5.0]]


def monitored(monitor_hook):
    def score(module):
        if module.global_rank == 1:
            module.log("score", (3.0, 1.0, 2.0, 2.0, 0.0)[module.current_epoch], sync_dist=True)

    class Scheduled(toys.Toy):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1.0 / 64)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    at_epoch_end = monitor_hook == "on_train_epoch_end"
    saver = pl.callbacks.ModelCheckpoint("best", "{epoch}", monitor="score", save_on_train_epoch_end=at_epoch_end)
    stopper = pl.callbacks.EarlyStopping("score", patience=2, check_on_train_epoch_end=at_epoch_end)
    held_out = toys.batches(toys.rank() if monitor_hook == "validation_step" else 1)
    trainer = toys.fit(Scheduled(**{monitor_hook: score}), 1, held_out, callbacks=[saver, stopper], max_epochs=5)
    return saver.best_model_path.rsplit("/")[-1], stopper.stopped_epoch, trainer.optimizers[0].param_groups[0]["lr"]


@pytest.mark.parametrize(
    "hook", ["on_validation_epoch_end", pytest.param("validation_step", marks=toys.needs_lightning_2)]
)
def test_monitors_act_alike_on_a_key_that_one_rank_logs(hook):
    assert run_ranks(2, monitored, hook) == [("epoch=1.ckpt", 3, 1.0 / 256)] * 2


@toys.needs_lightning_2
def test_monitors_see_a_key_from_the_modules_epoch_end_hook():
    assert run_ranks(2, monitored, "on_train_epoch_end") == [("epoch=1.ckpt", 3, 1.0 / 256)] * 2


def results_of_uneven_dataloaders(lengths):
    model = toys.Toy(validation_step=lambda m: m.log("x", 1.0 + m.global_rank + 10 * m.dataloader_idx, sync_dist=True))
    return toys.trainer().validate(model, [toys.batches(count) for count in lengths[toys.rank()]], verbose=False)


@toys.needs_lightning_2
@pytest.mark.parametrize(
    ("lengths", "right"),
    [
        ([[0], [2]], [{"x": 2.0}]),
        ([[0, 0], [1, 1]], [{"x/dataloader_idx_0": 2.0}, {"x/dataloader_idx_1": 12.0}]),
        ([[3, 0], [1, 1]], [{"x/dataloader_idx_0": 1.25}, {"x/dataloader_idx_1": 12.0}]),
        ([[0, 1], [1, 1]], [{"x/dataloader_idx_0": 2.0}, {"x/dataloader_idx_1": 11.5}]),
    ],
)
def test_validate_returns_the_same_results_on_a_rank_with_empty_dataloaders(lengths, right):
    assert run_ranks(2, results_of_uneven_dataloaders, lengths) == [right] * 2


def steps_validated_by_the_clock():
    def step(module):
        if module.global_rank == 1 and module.batch_idx == 1:  # Only this rank's clock says that it is time.
            module.trainer._last_val_time -= 7200

    model = toys.Toy(training_step=step, on_validation_epoch_end=lambda m: m.seen.append(m.global_step))
    toys.fit(model, 4, toys.batches(1), val_check_interval="00:01:00:00", timeout=10)
    return model.seen


@pytest.mark.skipif(tuple(map(int, pl.__version__.split(".")[:2])) < (2, 6), reason="timed validation came in 2.6")
def test_timed_validation_runs_after_the_same_step_on_every_rank():
    assert run_ranks(2, steps_validated_by_the_clock, seconds=30) == [[2], [2]]
