"""What the backend sends, what it keeps, and what it tells a tracer."""

import gc
import sys
import types
from collections import Counter

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics

from kit.backend import loop_keys
from kit.backend.transport.connection import RankConnection
from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks, run_ranks


class Recorder:
    def __init__(self):
        self.events = []
        sys.modules["_ranktrace"] = types.SimpleNamespace(backend_observer=self)

    def meeting_began(self, point, ranks):
        self.events.append(("meeting", ranks))

    def read_began(self, keys, ranks):
        self.events.append(("read", keys, ranks))

    def wait_ended(self, succeeded):
        self.events.append(("ended", succeeded))

    def logged(self, hook, key, dataloader, value, *how):
        self.events.append(("logged", hook, key, dataloader, float(value), *how))

    def reported(self, hook, key, dataloader, value, batch):
        self.events.append(("reported", hook, key, dataloader, float(value), batch))


class LogsAtBatchEnd(pl.Callback):
    def on_train_batch_end(self, *_):
        self.log("late", 1.0, sync_dist=True)


def sent_in_each_step(keys, late):
    sent, marks = [], {"train": [], "validation": []}
    gather = RankConnection._gather
    RankConnection._gather = lambda self, point, data: sent.append(len(data)) or gather(self, point, data)
    all_reduce = torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda *args, **kwargs: sent.append("all_reduce") or all_reduce(*args, **kwargs)

    def step(stage):
        def hook(module):
            marks[stage].append(len(sent))
            for key in range(keys):
                module.log(f"{stage}{key}", 1.0, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)

        return hook

    model = toys.Toy(training_step=step("train"), validation_step=step("validation"))
    callbacks = [pl.callbacks.ModelCheckpoint(), *([LogsAtBatchEnd()] if late else [])]
    toys.fit(model, 6, toys.batches(4), callbacks=callbacks, logger=toys.Rows(), enable_progress_bar=True)
    return Counter(sent[marks["train"][1] : marks["train"][5]]), len(set(marks["validation"]))


@pytest.mark.parametrize(("keys", "late", "each_step"), [(1, False, 1), (50, False, 1), (50, True, 2)])
def test_a_steady_step_sends_numbers_only_and_an_evaluation_step_nothing(keys, late, each_step):
    row_bytes = 8 * (4 + 2 * (keys + late))  # a header, and a value and a flag for each key
    assert run_on_new_ranks(2, sent_in_each_step, keys, late) == [({row_bytes: 4 * each_step}, 1)] * 2


def with_much_to_send():
    name = "x" * 8_000_000
    model = toys.Toy(training_step=lambda module: module.log(name, float(module.global_rank), sync_dist=True))
    return float(toys.fit(model, 1).callback_metrics[name])


@toys.both_transports
def test_a_meeting_carries_more_than_a_sockets_buffer(transport):
    assert run_ranks(3, toys.over, transport, with_much_to_send) == [1.0] * 3


def objects_alive_at(steps):
    def step(module):
        for key in range(10):
            module.log(f"x{key}", torch.tensor(1.0), on_epoch=True, sync_dist=key > 4)
        if module.batch_idx in steps:
            gc.collect()
            containers = [kept for kept in gc.get_objects() if type(kept) in (list, dict)]
            module.seen.append(len(containers) + sum(map(len, containers)))

    gc.freeze()
    model = toys.Toy(training_step=step)
    toys.fit(model, max(steps) + 1)
    return model.seen


def test_nothing_is_kept_for_each_training_step():
    for early, late in run_on_new_ranks(2, objects_alive_at, (20, 220)):
        assert late - early < 100


def observed():
    def step(module):
        module.log("x", 1.0 + module.global_rank, on_epoch=True, sync_dist=True, batch_size=1 + 2 * module.global_rank)
        module.log("local", torch.tensor(7.0), reduce_fx="max")
        if module.global_rank == 0:
            module.read("x")

    recorder = Recorder()
    held_out = [toys.streamed(1), toys.streamed(toys.rank())]
    validate = {"validation_step": lambda module: module.log("v", 3.0, on_step=True, sync_dist=True)}
    toys.fit(toys.Toy(training_step=step, **validate), 1, held_out)
    return recorder.events


def test_the_observer_hears_of_every_wait_call_and_value():
    first, second = run_on_new_ranks(2, observed)

    def of(events, *kinds):
        return [event[1:] for event in events if event[0] in kinds]

    for events in (first, second):
        waits = [event for event in events if event[0] in ("meeting", "read", "ended")]
        assert waits[1::2] == [("ended", True)] * (len(waits) // 2)
        assert of(events, "reported") == [
            ("training_step", "x", None, 1.5, 0),
            ("training_step", "local", None, 7.0, 0),
            ("validation_step", "v", 0, 3.0, 0),
            ("validation_step", "v", 1, 3.0, 0),
            ("validation_step", "v", 0, 3.0, None),
            ("validation_step", "v", 1, 3.0, None),
            ("training_step", "x", None, 1.75, None),
        ]
    assert of(first, "meeting") == of(second, "meeting")
    assert (of(first, "read"), of(second, "read")) == ([(("x",), (1,))], [])
    assert of(first, "logged") == [
        ("training_step", "x", None, 1.0, 1, True, True, "mean", True, None),
        ("training_step", "local", None, 7.0, 1, True, False, "max", False, None),
        ("validation_step", "v", 0, 3.0, 2, True, True, "mean", True, None),
    ]


def observed_around_a_reset():
    def step(module):
        module.total.update(1.0)
        module.log("total", module.total, on_step=False, on_epoch=True)

    def epoch_end(module):
        recorder.events.append(("reset",))
        module.total.reset()

    recorder, model = Recorder(), toys.Toy(training_step=step, on_train_epoch_end=epoch_end)
    recorder.logged, model.total = lambda *_: None, torchmetrics.SumMetric()
    toys.fit(model)
    return [event for event in recorder.events if event[0] in ("reported", "reset")]


@pytest.mark.parametrize("size", [1, 2])
def test_a_metric_is_reported_when_it_is_computed(size):
    right = [("reported", "training_step", "total", None, 2.0 * size, None), ("reset",)]
    assert run_on_new_ranks(size, observed_around_a_reset) == [right] * size


def with_values_left_on_the_device(deferred):
    if deferred:
        loop_keys.CPU = torch.device("meta")  # Makes the backend treat host tensors as it treats an accelerator's.

    def step(module):
        value = torch.tensor(1.5 + module.global_rank + 2 * module.batch_idx)
        for reduce, sync in [("mean", True), ("max", True), ("sum", False)]:
            options = {"on_step": True, "on_epoch": True, "reduce_fx": reduce, "sync_dist": sync}
            module.log(f"{module.training}/{reduce}", value, batch_size=1 + module.batch_idx, **options)
        value.zero_()
        if module.global_rank == module.batch_idx:
            module.read(f"{module.training}/mean_step", "logged_metrics")

    model, logger = toys.Toy(training_step=step, validation_step=step), toys.Rows()
    toys.fit(model, 3, toys.streamed(2 + toys.rank()), logger=logger)
    return logger.rows, model.seen


def test_values_fetched_together_equal_values_read_at_once():
    at_once, together = (run_on_new_ranks(2, with_values_left_on_the_device, deferred) for deferred in (False, True))
    assert together == at_once
    assert [seen for _, seen in together] == [[2.0, 2.0], [4.0, 4.0]]
