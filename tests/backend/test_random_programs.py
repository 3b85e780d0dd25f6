"""Seeded random logging programs, checked against plain arithmetic on what each rank logged."""

import os
import random
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch

from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", "20"))
EPOCHS = 2
TRAIN_HOOKS = ["on_train_batch_start", "training_step", "on_after_backward", "on_train_batch_end"]
EPOCH_HOOKS = ["on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end"]


class Key(NamedTuple):
    name: str
    hook: str
    reduce: str
    on_step: bool
    on_epoch: bool
    synced: bool
    paired: bool
    """Synced among ranks 0 and 1 only, while any other rank keeps it to itself."""
    chance: float

    def shown_as(self, level, loader):
        name = f"{self.name}_{level}" if self.on_step and self.on_epoch else self.name
        return name if loader is None else f"{name}/dataloader_idx_{loader}"

    def ranks_with(self, rank, size):
        if self.synced and not self.paired:
            return range(size)
        return range(2) if self.synced and rank < 2 else [rank]


class Program:
    def __init__(self, seed, size):
        self.seed, self.size = seed, size
        rng = random.Random(seed)
        self.train_batches = rng.randint(1, 3)
        self.streamed = rng.random() < 0.5
        loaders = rng.choice([1, 1, 2, 3])
        least = 1 if toys.LEGACY else 0
        self.lengths = [[rng.randint(least, 3) for _ in range(loaders)] for _ in range(size)]
        self.loaders = [None] if loaders == 1 else list(range(loaders))
        self.keys = []
        for number in range(rng.randint(6, 16)):
            hook = rng.choice([*TRAIN_HOOKS, *EPOCH_HOOKS, "validation_step", "validation_step", "validation_step"])
            levels = (False, True) if hook in EPOCH_HOOKS else rng.choice([(True, False), (False, True), (True, True)])
            reduce = rng.choice(["mean", "mean", "sum", "min", "max"])
            sharing = (rng.random() < 0.85, size > 2 and rng.random() < 0.25)
            self.keys.append(Key(f"k{number}", hook, reduce, *levels, *sharing, rng.choice([1, 0.7, 0.3])))

    def validates(self, rank):
        return self.streamed or any(self.lengths[rank])

    def logs(self, rank, epoch, hook, loader, batch):
        """What a rank logs at one moment, in its own order: (key, value, batch size)."""
        if hook == "validation_step" and batch >= self.lengths[rank][loader or 0]:
            return []
        if hook == "on_validation_epoch_end" and not self.validates(rank):
            return []
        rng = random.Random(f"{self.seed} {rank} {epoch} {hook} {loader} {batch}")
        keys = [key for key in self.keys if key.hook == hook and rng.random() < key.chance]
        rng.shuffle(keys)
        return [(key, rng.randint(-400, 400) / 8, rng.randint(1, 7)) for key in keys]

    def reads(self, rank, *moment):
        """Either one rank reads after each of its calls, or some ranks read after their last."""
        rng = random.Random(f"{self.seed} {moment}")
        style, one, some = rng.random(), rng.randrange(self.size), [rng.random() < 0.6 for _ in range(self.size)]
        if style < 0.2:
            return "each" if rank == one else None
        return "last" if style < 0.6 and some[rank] else None

    def value(self, key, rank, epoch, loader, batches, weighted):
        calls = [
            (value, size if weighted else 1)
            for other in key.ranks_with(rank, self.size)
            for batch in batches
            for logged, value, size in self.logs(other, epoch, key.hook, loader, batch)
            if logged == key
        ]
        if not calls:
            return None
        if key.reduce == "mean":
            return sum(value * size for value, size in calls) / sum(size for _, size in calls)
        return {"sum": sum, "min": min, "max": max}[key.reduce](value for value, _ in calls)

    def step_row(self, rank, epoch, hooks, loader, batch):
        values = {key: self.value(key, rank, epoch, loader, [batch], False) for key in self.keys if key.hook in hooks}
        return {key.shown_as("step", loader): v for key, v in values.items() if key.on_step and v is not None}

    def epoch_row(self, rank, epoch, hooks, loader, batches):
        values = {key: self.value(key, rank, epoch, loader, batches, True) for key in self.keys if key.hook in hooks}
        return {key.shown_as("epoch", loader): v for key, v in values.items() if key.on_epoch and v is not None}

    def rows(self, rank):
        """What the logger of one rank must get, as (step, row)."""
        rows, next_steps = [], defaultdict(int)
        for epoch in range(EPOCHS):
            latest = {}
            for batch in range(self.train_batches):
                latest.update(self.step_row(rank, epoch, TRAIN_HOOKS, None, batch))
                rows.append((epoch * self.train_batches + batch, dict(latest)))
            last_step, results = rows[-1][0], self.epoch_row(rank, epoch, ["on_validation_epoch_end"], None, [0])
            for loader in self.loaders:
                fresh = [self.step_row(rank, epoch, ["validation_step"], loader, batch) for batch in range(3)]
                own = self.lengths[rank][loader or 0]
                count = max([own, *(batch + 1 for batch, row in enumerate(fresh) if row)])
                synced = {key.shown_as("step", loader) for key in self.keys if len(key.ranks_with(rank, self.size)) > 1}
                latest = {}
                for batch in range(count):
                    latest.update(fresh[batch])
                    row = {name: value for name, value in latest.items() if batch < own or name in synced}
                    rows.append((next_steps[loader] + batch, row))
                next_steps[loader] += count
                results.update(self.epoch_row(rank, epoch, ["validation_step"], loader, range(3)))
            rows.append((last_step, results))
            trained = self.epoch_row(rank, epoch, TRAIN_HOOKS, None, range(self.train_batches))
            rows.append((last_step, {**trained, **self.epoch_row(rank, epoch, EPOCH_HOOKS[:2], None, [0])}))
        return [(step, row) for step, row in rows if row]


class Runner(toys.Toy):
    def __init__(self, program, pair):
        super().__init__()
        self.program, self.pair = program, pair

    def call(self, hook):
        program, rank, epoch = self.program, self.global_rank, self.current_epoch
        loader = program.loaders[self.dataloader_idx] if hook == "validation_step" else None
        batch = 0 if hook in EPOCH_HOOKS else self.batch_idx
        logs, reads = program.logs(rank, epoch, hook, loader, batch), program.reads(rank, epoch, hook, loader, batch)
        for done, (key, value, batch_size) in enumerate(logs, 1):
            self.log(
                key.name,
                torch.tensor(value) if batch_size % 2 else value,
                on_step=key.on_step,
                on_epoch=key.on_epoch,
                reduce_fx=key.reduce,
                batch_size=batch_size,
                sync_dist=len(key.ranks_with(rank, program.size)) > 1,
                sync_dist_group=self.pair if key.paired and rank < 2 else None,
            )
            if reads == "each" or (reads == "last" and done == len(logs)):
                self.check([key for key, _, _ in logs[:done]], hook, loader, batch)

    def check(self, keys, hook, loader, batch):
        shown, level = self.trainer.logged_metrics, "epoch" if hook in EPOCH_HOOKS else "step"
        if toys.LEGACY and hook == "on_train_epoch_start":  # It shows step values there.
            return
        for key in keys:
            if level == "epoch" or key.on_step:
                right = self.program.value(key, self.global_rank, self.current_epoch, loader, [batch], level == "epoch")
                self.seen.append((key, batch, float(shown[key.shown_as(level, loader)]), right))

    def on_train_epoch_start(self):
        self.call("on_train_epoch_start")

    def on_train_batch_start(self, batch, batch_idx):
        self.batch_idx = batch_idx
        self.call("on_train_batch_start")

    def on_train_batch_end(self, *_):
        self.call("on_train_batch_end")


def run_programs(seeds):
    torch.distributed.init_process_group("gloo", rank=toys.rank(), world_size=toys.size())
    pair, results = torch.distributed.new_group([0, 1]), []
    for seed in seeds:
        program, logger = Program(seed, toys.size()), toys.Rows()
        make = toys.streamed if program.streamed else toys.batches
        model, held_out = Runner(program, pair), [make(length) for length in program.lengths[toys.rank()]]
        toys.fit(model, program.train_batches, held_out, logger=logger, max_epochs=EPOCHS, timeout=20)
        results.append((logger.rows, [(tuple(key), *rest) for key, *rest in model.seen]))
    return results


@toys.both_transports
@pytest.mark.parametrize("size", [2, 3])
def test_rows_and_reads_equal_plain_arithmetic(size, transport):
    first = 10_000 * size + (5000 if transport == "two nodes" else 0)
    seeds = range(first, first + PROGRAMS)
    reads = 0
    for rank, results in enumerate(
        run_on_new_ranks(size, toys.over, transport, run_programs, seeds, seconds=60 + 5 * PROGRAMS)
    ):
        for seed, (rows, seen) in zip(seeds, results, strict=True):
            got = [(step, {name: value for name, value in row.items() if name != "epoch"}) for step, row in rows]
            right = [(step, pytest.approx(row, rel=1e-6)) for step, row in Program(seed, size).rows(rank)]
            assert got == right, f"seed {seed}, rank {rank}"
            for key, batch, value, right_value in seen:
                assert value == pytest.approx(right_value, rel=1e-6), f"seed {seed}, rank {rank}, {key}, batch {batch}"
            reads += len(seen)
    assert reads > 5 * PROGRAMS
