"""When the ranks cannot agree, each gets an error that says why. None waits for ever."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks, run_ranks


def error_with(hook, options_of_last_rank, from_batch=0):
    def script(module):
        last = module.global_rank == toys.size() - 1
        if module.batch_idx >= from_batch or not last:
            module.log("score", 1.0, **{"sync_dist": True, **(options_of_last_rank if last else {})})

    return toys.error_of(toys.fit, toys.Toy(**{hook: script}), 2, toys.batches(2))


@pytest.mark.parametrize(
    ("hook", "options", "from_batch", "told"),
    [
        ("training_step", {"reduce_fx": "sum"}, 0, "rank 2: reduce_fx='sum'"),
        ("training_step", {"reduce_fx": "max"}, 1, "rank 2: reduce_fx='max'"),
        ("validation_step", {"on_step": True}, 0, "rank 2: reduce_fx='mean', on_step=True"),
        ("on_train_epoch_end", {"sync_dist": False}, 0, "not synced"),
    ],
)
def test_a_disagreement_is_one_error_that_names_the_key_and_the_ranks(hook, options, from_batch, told):
    errors = run_ranks(3, error_with, hook, options, from_batch)
    assert errors == [errors[0]] * 3
    kind, message = errors[0]
    assert kind == "SafeLoggingError"
    assert f"'score' in {hook}" in message
    assert "ranks 0, 1: reduce_fx='mean'" in message
    assert told in message


def test_ranks_may_differ_in_where_a_key_is_shown():
    assert run_ranks(2, error_with, "training_step", {"prog_bar": True, "logger": False}) == [None, None]


def disagreement_met_by_a_read():
    def step(module):
        module.log("score", 1.0, sync_dist=True, reduce_fx=("mean", "sum")[module.global_rank])
        module.read("score")

    model = toys.Toy(on_train_epoch_end=step)
    return toys.error_of(toys.fit, model), model.seen


def test_a_read_never_mixes_two_reductions():
    first, second = run_ranks(2, disagreement_met_by_a_read)
    assert first == second
    assert "disagree about how to log 'score'" in first[0][1]
    assert first[1] == []


def when_one_rank_raises(culprit, read, workers):
    def step(module):
        if module.global_rank == culprit:
            raise ValueError("bad row")
        module.log("score", 1.0, on_step=True, sync_dist=True)
        if read:
            module.read("score_step", "logged_metrics")

    held_out = DataLoader(torch.ones(2, 2), num_workers=workers, persistent_workers=workers > 0)
    error = toys.error_of(toys.fit, toys.Toy(validation_step=step), 1, held_out, timeout=600)
    return error, toys.threads_left()


@toys.both_transports
@pytest.mark.parametrize(("culprit", "read", "workers"), [(0, False, 0), (2, False, 1), (1, True, 0)])
def test_a_rank_that_raises_releases_the_others_though_its_process_lives_on(transport, culprit, read, workers):
    results = run_ranks(3, toys.over, transport, when_one_rank_raises, culprit, read, workers, seconds=60)
    assert results.pop(culprit) == (("ValueError", "bad row"), [])
    for (kind, message), threads in results:
        assert (kind, threads) == ("SafeLoggingError", [])
        assert f"rank {culprit} raised ValueError: bad row" in message


class RaisesOnRankOne(pl.Callback):
    def __init__(self, hook):
        setattr(self, hook, self.maybe_raise)

    def maybe_raise(self, trainer, *_):
        if trainer.global_rank == 1:
            raise ValueError("bad hook")


def when_a_hook_raises(hook):
    options = {"callbacks": [RaisesOnRankOne(hook)], "num_sanity_val_steps": 1, "timeout": 600}
    model, trainer = toys.Toy(), toys.trainer(**options)
    trainer.strategy.barrier = lambda *_: None  # Lightning's own waits would come first, and are not the backend's.
    return toys.error_of(trainer.fit, model, toys.streamed(1), toys.streamed(1))


@toys.needs_lightning_2
@pytest.mark.parametrize("hook", ["on_sanity_check_start", "on_train_batch_end", "on_train_epoch_end"])
def test_an_error_in_a_callback_reaches_the_rank_that_waits(hook):
    (kind, message), raised = run_ranks(2, when_a_hook_raises, hook, seconds=60)
    assert (kind, raised) == ("SafeLoggingError", ("ValueError", "bad hook"))
    assert "rank 1 raised ValueError: bad hook" in message


def when_the_last_rank_is_stuck(script):
    def epoch_end(module):
        if module.global_rank == toys.size() - 1:
            toys.wait_for_file("gave up")
        elif script == "read":
            module.log("score", 1.0, sync_dist=True)
            module.read("score")

    toys.join_group()
    error = toys.error_of(toys.fit, toys.Toy(on_train_epoch_end=epoch_end), timeout=2)
    open("gave up", "w").close()
    return error


@toys.both_transports
def test_a_meeting_ends_at_the_strategys_timeout_and_names_who_is_missing(transport):
    for kind, message in run_on_new_ranks(3, toys.over, transport, when_the_last_rank_is_stuck, "meet", seconds=60):
        assert kind == "SafeLoggingError"
        assert "waited 2 s" in message
        assert "rank 2 (in on_train_epoch_end)" in message


def test_a_read_ends_at_the_strategys_timeout_and_names_the_key_and_who_is_missing():
    for kind, message in run_on_new_ranks(2, when_the_last_rank_is_stuck, "read", seconds=60):
        assert kind == "SafeLoggingError"
        assert "'score' in on_train_epoch_end" in message
        assert "waited 2 s for rank 1" in message


def with_the_callback_on_rank_zero_only():
    model = toys.Toy(validation_step=lambda module: None)
    return toys.error_of(toys.trainer(fixed=toys.rank() == 0, timeout=3).validate, model, toys.streamed(1))


def test_a_rank_without_the_callback_is_named():
    kind, message = run_on_new_ranks(2, with_the_callback_on_rank_zero_only)[0]
    assert kind == "SafeLoggingError"
    assert "for rank 1. Every rank's Trainer needs the callback" in message


def fit_again_after_an_error():
    error_with("training_step", {"reduce_fx": "sum"})
    model = toys.Toy(training_step=lambda module: module.log("score", 1.0 + module.global_rank, sync_dist=True))
    return toys.floats(toys.fit(model).callback_metrics)


def test_a_failed_run_does_not_spoil_the_next():
    assert run_ranks(2, fit_again_after_an_error) == [{"score": 1.5}] * 2
