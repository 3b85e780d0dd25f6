"""A script may catch an exception that every rank raises, and go on. Each rank gets its own, however slow it is."""

import gc
import threading
import time
import weakref

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics

from kit.backend.transport import departures
from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks, run_ranks

pytestmark = toys.needs_lightning_2
STEP_HOOKS = [
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_batch_end",
]
EPOCH_HOOKS = ["on_train_start", "on_train_epoch_start", "on_validation_epoch_end", "on_train_epoch_end"]


class Pruned(Exception):
    pass


class Stopped(BaseException):
    pass


class Pruner(pl.Callback):
    """Logs a value in one hook, and raises with what it reads back. One rank waits until the other has raised."""

    def __init__(self, hook, slow_rank, error=Pruned, log=None):
        self.slow_rank, self.error, self.hook = slow_rank, error, hook
        self.log_value = log or (lambda module: module.log("x", 1.0 + module.global_rank, **self.options()))
        setattr(self, hook, self.prune)

    def options(self):
        return {"sync_dist": True, "on_step": self.hook in STEP_HOOKS, "on_epoch": self.hook not in STEP_HOOKS}

    def prune(self, trainer, module, *_):
        self.log_value(module)
        raised = f"raised {next(_TRIALS)}"
        if trainer.global_rank == self.slow_rank:
            toys.wait_for_file(raised)
            time.sleep(0.05)
        value = float(trainer.logged_metrics["x"])
        open(raised, "w").close()
        raise self.error(value)


_TRIALS = iter(range(1000))


def trial(pruner, model=None):
    try:
        toys.fit(model or toys.Toy(), 2, toys.batches(1), callbacks=[pruner], timeout=20)
    except (Pruned, Stopped) as error:
        return error.args[0]
    return "not pruned"


def healthy_trial():
    model = toys.Toy(training_step=lambda module: module.log("x", 5.0 + module.global_rank, sync_dist=True))
    return float(toys.fit(model, 1).callback_metrics["x"])


def sweep_over_hooks():
    pruned = {hook: trial(Pruner(hook, number % 2)) for number, hook in enumerate(STEP_HOOKS + EPOCH_HOOKS)}
    return pruned, trial(Pruner("on_after_backward", 1, Stopped)), healthy_trial(), toys.threads_left()


def test_a_trial_may_be_pruned_in_any_hook():
    assert run_ranks(2, sweep_over_hooks) == [(dict.fromkeys(STEP_HOOKS + EPOCH_HOOKS, 1.5), 1.5, 5.5, [])] * 2


def slower_than_the_grace():
    """The quick ranks are already in the script's next collective when the slow one reads."""
    departures.GRACE_S = 0
    results = []
    for slow_rank in (0, 2):
        total = torch.tensor(trial(Pruner("on_before_optimizer_step", slow_rank)))
        torch.distributed.all_reduce(total)
        results.append(float(total))
    return results, healthy_trial(), toys.threads_left()


@toys.both_transports
def test_a_rank_answers_from_inside_the_scripts_next_collective(transport):
    assert run_on_new_ranks(3, toys.over, transport, slower_than_the_grace) == [([6.0, 6.0], 6.0, [])] * 3


def with_a_key_on_the_slow_rank_only():
    def log(module):
        module.log("x", 1.0 + module.global_rank, sync_dist=True)
        if module.global_rank == 1:
            module.log("extra", 1.0, sync_dist=True)

    return trial(Pruner("on_after_backward", 1, log=log))


def test_the_slow_rank_may_have_a_key_of_its_own():
    assert run_ranks(2, with_a_key_on_the_slow_rank_only) == [1.5] * 2


def with_a_metric_that_the_script_resets():
    departures.GRACE_S = 0
    model = toys.Toy(training_step=lambda module: module.total.update(1.0 + module.global_rank))
    model.total = torchmetrics.SumMetric()
    value = trial(Pruner("on_train_epoch_end", 1, log=lambda module: module.log("x", module.total)), model)
    model.total.reset()
    return value


def test_a_metric_is_read_as_it_was_when_its_rank_raised():
    assert run_on_new_ranks(2, with_a_metric_that_the_script_resets) == [6.0] * 2


def rank_zero_ends_at_once():
    value = trial(Pruner("on_before_optimizer_step", 1))
    if toys.rank() == 0:
        torch.distributed.destroy_process_group()
        gc.collect()
    return value


def test_the_store_outlasts_the_slow_ranks_read():
    assert run_on_new_ranks(2, rank_zero_ends_at_once) == [1.5] * 2


def model_is_freed():
    departures.GRACE_S = 0
    model = toys.Toy()
    freed = weakref.ref(model)
    trial(Pruner("on_before_optimizer_step", 1), model)
    del model
    toys.threads_left()
    gc.collect()
    return freed() is None


def test_a_pruned_trials_model_is_not_kept():
    assert run_on_new_ranks(2, model_is_freed) == [True] * 2


class Tuned(toys.Toy):
    """Logs its batch size, and runs out of memory in the second batch when that is above 4."""

    def __init__(self):
        super().__init__()
        self.batch_size, self.lr = 2, 0.01

    def train_dataloader(self):
        return toys.batches(3, self.batch_size) if self.batch_size <= 4 else toys.batches(9, self.batch_size)

    def val_dataloader(self):
        return toys.batches(1)

    def training_step(self, batch, batch_idx):
        searching = len(self.trainer.callbacks) < 2
        value = 100.0 if searching else batch_idx + self.global_rank
        self.log("x", float(value), on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
        if len(batch) > 4 and batch_idx == 1:
            raise RuntimeError("CUDA out of memory.")
        if not searching:
            self.read("x_step")
        return super().training_step(batch, batch_idx)


def after_a_search(kind):
    if kind == "learning rate":
        finder = pl.callbacks.LearningRateFinder(num_training_steps=4, update_attr=False, early_stop_threshold=None)
    else:
        finder = pl.callbacks.BatchSizeFinder(steps_per_trial=2)
    model, trainer = Tuned(), toys.trainer(callbacks=[finder], limit_val_batches=0)
    trainer.fit(model)
    return model.seen, float(trainer.callback_metrics["x_epoch"])


@pytest.mark.parametrize(
    ("kind", "size", "right"), [("learning rate", 2, ([0.5, 1.5, 2.5], 1.5)), ("batch size", 1, ([0, 1, 2], 1.0))]
)
def test_a_finders_steps_are_no_part_of_the_epoch_that_follows(kind, size, right):
    assert run_ranks(size, after_a_search, kind) == [right] * size


def loop_run_again_after_an_error():
    class RunsTheLoopFirst(pl.Callback):
        def on_fit_start(self, trainer, module):
            state, callbacks = trainer.fit_loop.state_dict(), trainer.callbacks
            trainer.callbacks, module.batch_size = [], 8
            toys.error_of(trainer.fit_loop.run)
            trainer.callbacks, module.batch_size = callbacks, 4
            trainer.fit_loop.load_state_dict(state)
            trainer.fit_loop.restarting, trainer.fit_loop._combined_loader = False, None

    model, trainer = Tuned(), toys.trainer(callbacks=[RunsTheLoopFirst()], limit_val_batches=0)
    trainer.fit(model)
    return model.seen, float(trainer.callback_metrics["x_epoch"])


def test_a_loop_that_is_run_again_after_an_error_starts_afresh():
    assert run_ranks(2, loop_run_again_after_an_error) == [([0.5, 1.5, 2.5], 1.5)] * 2


def rows_of_a_validation_that_raises(fixed, sanity_steps):
    def validation_step(module):
        if module.batch_idx == 2:
            raise Pruned
        module.log("own", 10.0 * module.batch_idx + module.global_rank, on_step=True, on_epoch=False)
        module.log("synced", 1.0, on_step=True, on_epoch=False, sync_dist=True)

    logger, model = toys.Rows(), toys.Toy(validation_step=validation_step)
    with pytest.raises(Pruned):
        toys.fit(model, 1, toys.batches(3), fixed=fixed, logger=logger, num_sanity_val_steps=sanity_steps)
    return logger.rows


@pytest.mark.parametrize(("sanity_steps", "steps"), [(0, [0, 1]), (3, [])])
def test_rows_that_need_no_other_rank_reach_the_logger_although_the_loop_raises(sanity_steps, steps):
    stock, fixed = (run_ranks(2, rows_of_a_validation_that_raises, each, sanity_steps) for each in (False, True))

    for stock_rows, rows in zip(stock, fixed, strict=True):
        assert [step for step, _ in rows] == steps
        assert rows == [(step, {name: row[name] for name in row.keys() - {"synced"}}) for step, row in stock_rows]


def threads_in_a_step():
    def look(module):
        module.read("x")
        seen.append((len(toys.answering_threads()), set(threading.enumerate()) - before))

    seen, before = [], set(threading.enumerate())
    toys.fit(toys.Toy(on_train_epoch_end=look), 1)
    return [(count, len(listed)) for count, listed in seen]


def test_a_script_that_joins_every_thread_does_not_find_the_backends():
    assert run_ranks(2, threads_in_a_step) == [[(1, 0)]] * 2
