"""Follows the first few passes of each loop over a data loader."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...format.frames import Frame
from ...format.moment import Moment
from ...format.training import DatasetColumn, PassEntry
from ..interning import InternedTable
from . import lines
from .datasets import Datasets
from .digests import BatchDigest
from .lines import ByIdentity
from .readback import Readback

FIRST_BATCHES = 12
_PASSES_A_LOOP, _MOST_PASSES = 3, 300


@dataclass(eq=False)
class FollowedPass:
    entry: PassEntry
    length: int | None
    digests: list[BatchDigest] = field(default_factory=list)
    fetched: int = 0
    steps: int = 0
    trains: bool = False
    is_complete: bool = False
    is_written: bool = False


class Passes:
    def __init__(self, table: InternedTable, readback: Readback, datasets: Datasets) -> None:
        self._table, self._readback, self._datasets = table, readback, datasets
        self._loops: dict[tuple, int] = {}
        self._passes_of_loop: Counter[int] = Counter()
        self._known_datasets: ByIdentity[tuple[int, tuple[DatasetColumn, ...]]] = ByIdentity()
        self._dataset_numbers = itertools.count()
        self._open: list[FollowedPass] = []
        self._since_step: dict[FollowedPass, None] = {}  # those that gave a batch, the latest last
        self.latest: tuple[int, BatchDigest] | None = None  # the latest batch, if it has a digest, and its pass

    def begin(
        self, loader: Any, made_at: Frame | None, read_at: Frame | None, moment: Moment, models: int
    ) -> FollowedPass | None:
        """Its first batch has come, so the sampler has dealt out its rows. `models` counts the modules so far."""
        dataset = loader.dataset
        identity = (made_at, read_at, type(dataset), moment.run, moment.stage, moment.loader, models)
        number = self._passes_of_loop.total()
        loop = self._loops.get(identity, len(self._loops))
        for earlier in [each for each in self._open if each.is_complete or each.entry.loop == loop]:
            self._write(earlier)
        if self._passes_of_loop[loop] >= _PASSES_A_LOOP or number >= _MOST_PASSES:
            return None
        self._loops[identity] = loop
        self._passes_of_loop[loop] += 1
        sharding, is_iterable = self._datasets.sharding(loader), isinstance(dataset, torch.utils.data.IterableDataset)
        owner = dataset if isinstance(dataset, torch.utils.data.Dataset) else loader
        known = self._known_datasets.get(owner)
        if not known:
            known = next(self._dataset_numbers), self._datasets.columns(dataset) if sharding else ()
            self._known_datasets.set(owner, known)
        entry = PassEntry(
            number,
            loop,
            dataset=known[0],
            dataset_class=type(dataset).__name__,
            is_iterable=is_iterable,
            stage=moment.stage,
            sharding=sharding,
            columns=known[1],
            made_at=made_at,
            read_at=read_at,
            rows_from=lines.definition(dataset, "__iter__" if is_iterable else "__getitem__"),
        )
        followed = FollowedPass(entry, len(loader) if sharding else None)
        self._open.append(followed)
        return followed

    def fetched(self, followed: FollowedPass | None, batch: Any) -> None:
        self.latest = None
        if followed is None:
            self._since_step.clear()
            return
        followed.fetched += 1
        followed.is_complete = followed.fetched == followed.length
        self._since_step.pop(followed, None)
        self._since_step[followed] = None
        if followed.fetched <= FIRST_BATCHES:
            followed.digests.append(BatchDigest(batch, self._readback))
            self.latest = followed.entry.number, followed.digests[-1]
        # In a shorter pass, a loader that fetches ahead may not have fed two steps yet.
        if (followed.trains and followed.fetched > FIRST_BATCHES) or (followed.is_complete and followed.fetched > 3):
            self._write(followed)

    def stepped(self) -> None:
        """A training step uses the batches since the last one. An evaluation's last batch may be among them, once."""
        if self._since_step:
            for followed in self._since_step:
                followed.steps += 1
                followed.trains |= followed.steps > 1
            followed.trains = True
            self._since_step.clear()

    def finish(self) -> None:
        for followed in list(self._open):
            self._write(followed)

    def _write(self, followed: FollowedPass) -> None:
        if followed.is_written:
            return
        followed.is_written = True
        self._open.remove(followed)
        entry = replace(followed.entry, steps=followed.steps, trains=followed.trains, is_complete=followed.is_complete)

        def add(_: Any) -> None:
            self._table.add(replace(entry, batches=tuple(each.text for each in followed.digests)))

        self._readback.read([], add)
