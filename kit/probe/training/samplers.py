"""Describes how a loader's rows are dealt out to the ranks, from what its sampler stores and is seen to give."""

from __future__ import annotations

from array import array
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...format.frames import Frame
from ...format.training import Sharding
from .. import inert

MOST_POSITIONS = 20_000
# They give each row once.
_PLAIN_SAMPLERS = ("SequentialSampler", "RandomSampler", "SeedableRandomSampler")


class DealtRows:
    """The positions in its dataset that one iterator has been given. They stand in for the lengths of the loader, the
    sampler and the dataset, which only the script's code could tell."""

    def __init__(self) -> None:
        self.is_counting = True
        self.positions = array("q")  # the first ones
        self.batch_sizes: list[int] = []  # of those
        self.batches = self.rows = self.extent = 0

    def add(self, indices: Any) -> None:
        rows = inert.elements(indices) or [indices]
        if [row for row in rows if type(row) is not int]:
            rows = [inert.number(row) for row in rows]
            self.is_counting = all(type(row) is int for row in rows)
        if not self.is_counting or min(rows) < 0 or max(rows) >= 2**63:
            self.is_counting, self.rows = False, 0
            return
        self.batches += 1
        self.rows += len(rows)
        self.extent = max(self.extent, max(rows) + 1)
        if len(self.positions) < MOST_POSITIONS:
            self.positions.extend(rows)
            self.batch_sizes.append(len(rows))


class Plan(NamedTuple):
    """What a sampler says of itself. A count of rows is 0 where it does not say."""

    sharding: Sharding
    gives_each_row_once: bool = True

    def as_dealt(self, dealt: DealtRows) -> Sharding:
        extent = dealt.extent if self.gives_each_row_once else dealt.rows * self.sharding.shards
        return replace(self.sharding, rows=dealt.rows, dataset_rows=self.sharding.dataset_rows or extent)


class Samplers:
    def __init__(self, made_at: inert.Notes[Frame | None]) -> None:
        self._made_at = made_at
        self._shuffle_seeds: inert.Notes[int] = inert.Notes()

    def dealing(self, sampler: Any) -> None:
        """A DistributedSampler is making an epoch's order."""
        seed, epoch = _integer(sampler, "seed"), _integer(sampler, "epoch")
        self._shuffle_seeds.remove(sampler)
        if seed is not None and epoch is not None:
            self._shuffle_seeds.set(sampler, hash(seed + epoch))

    def plan(self, source: Any) -> Plan | None:
        """`source` gives a loader its indices: a batch sampler, or a sampler."""
        data: Any = torch.utils.data
        if inert.class_name(source) == "BatchSamplerShard":
            return _accelerates_plan(source)
        sampler = source if inert.is_a(source, data.DistributedSampler) else inert.attribute(source, "sampler")
        shard, shards, rows = (_integer(sampler, name) for name in ("rank", "num_replicas", "num_samples"))
        if not inert.is_a(sampler, data.DistributedSampler) or shard is None or shards is None or rows is None:
            return None
        is_plain = inert.class_attribute(sampler, "__iter__") is data.DistributedSampler.__iter__
        is_plain &= source is sampler or type(source) is data.BatchSampler
        shuffles = bool(_integer(sampler, "shuffle"))
        sharding = Sharding(
            sampler="DistributedSampler",
            shard=shard,
            shards=shards,
            rows=rows,
            # Lightning deals out what the script's own sampler gave, which may be any rows of the dataset.
            dataset_rows=len(inert.elements(inert.attribute(sampler, "dataset._sampler_list"))),
            shuffles=shuffles,
            shuffle_seed=self._shuffle_seeds.get(sampler) if is_plain and shuffles else None,
            made_at=self._made_at.get(sampler),
        )
        return Plan(sharding)


def _accelerates_plan(batches: Any) -> Plan | None:
    """Accelerate deals out whole batches, and fills the last ones with rows from the start."""
    shard, shards = _integer(batches, "process_index"), _integer(batches, "num_processes")
    if shard is None or shards is None:
        return None
    inner = inert.attribute(batches, "batch_sampler")
    sampler = inert.attribute(inner, "sampler")
    is_plain = type(inner) is torch.utils.data.BatchSampler and inert.class_name(sampler) in _PLAIN_SAMPLERS
    is_plain &= not (_integer(sampler, "replacement") or _integer(sampler, "_num_samples"))
    return Plan(Sharding("Accelerate", shard, shards, 0, 0), is_plain)


def _integer(owner: Any, name: str) -> int | None:
    value = inert.number(inert.attribute(owner, name))
    return value if type(value) is int else None
