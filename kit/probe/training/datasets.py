"""Describes a data loader's sampler and dataset. It fetches no row, since that may draw a random number."""

from __future__ import annotations

import heapq
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from ...format.frames import Frame
from ...format.training import DatasetColumn, Sharding
from .digests import digest_of, is_numpy_array
from .lines import ByIdentity
from .readback import is_readable, sample_of, stride_for

_SAMPLE, _SMALLEST, _MOST_COLUMNS, _DEEPEST = 1024, 16, 8, 4
# A few labels can all differ by chance.
_FEWEST_ROWS, _MOST_ROWS, _MOST_TENSORS = 32, 200_000, 20_000


class Datasets:
    def __init__(self) -> None:
        self.made_at: ByIdentity[Frame | None] = ByIdentity()  # samplers and subsets
        self.shuffle_seeds: ByIdentity[int] = ByIdentity()  # each DistributedSampler's, when it last dealt out rows

    def sharding(self, loader: Any) -> Sharding | None:
        data: Any = torch.utils.data
        batches = loader.batch_sampler
        if type(batches).__name__ == "BatchSamplerShard":
            return _accelerate_sharding(batches)
        sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
        if not (isinstance(sampler, data.DistributedSampler) and hasattr(sampler, "total_size")):
            return None
        is_plain = type(sampler).__iter__ is data.DistributedSampler.__iter__
        is_plain &= batches is None or type(batches) is data.BatchSampler
        rows = len(sampler)
        if getattr(batches, "drop_last", False):
            rows -= rows % batches.batch_size
        return Sharding(
            sampler="DistributedSampler",
            shard=int(sampler.rank),
            shards=int(sampler.num_replicas),
            rows=rows,
            dataset_rows=len(sampler.dataset),
            shuffles=bool(sampler.shuffle),
            shuffle_seed=self.shuffle_seeds.get(sampler) if is_plain else None,
            made_at=self.made_at.get(sampler),
        )

    def columns(self, dataset: Any) -> tuple[DatasetColumn, ...]:
        return tuple(column for _, column in zip(range(_MOST_COLUMNS), self._columns(dataset, 0), strict=False))

    def _columns(self, dataset: Any, depth: int) -> Iterator[DatasetColumn]:
        data = torch.utils.data
        if isinstance(dataset, data.Subset) and (indices := _sample(dataset.indices)) is not None:
            order = digest_of((len(dataset.indices), [int(index) for index in indices]))
            yield DatasetColumn("Subset.indices", order, made_at=self.made_at.get(dataset))
        attributes = vars(dataset) if isinstance(dataset, data.Dataset) else {"rows": dataset}
        for name, value in list(attributes.items()):
            parts = value if name in ("tensors", "datasets") and isinstance(value, list | tuple) else [value]
            for part in parts[:_MOST_COLUMNS]:
                if isinstance(part, data.Dataset) and depth < _DEEPEST:
                    yield from self._columns(part, depth + 1)
                elif not isinstance(dataset, data.Subset) and (rows := _row_keys(part)):
                    smallest = tuple(map(digest_of, heapq.nsmallest(_SMALLEST, rows)))
                    yield DatasetColumn(name, digest_of(_sample(rows)), smallest)


def _accelerate_sharding(batches: Any) -> Sharding | None:
    """Accelerate deals out whole batches, and fills the last ones with rows from the start."""
    plain: Any = torch.utils.data.BatchSampler
    if not batches.batch_size or type(batches.batch_sampler) is not plain:
        return None
    shards, dataset_rows = batches.num_processes, len(batches.batch_sampler.sampler)
    size = batches.batch_size // shards if batches.split_batches else batches.batch_size
    rows = len(batches) * size if batches.even_batches else dataset_rows // shards
    return Sharding("Accelerate", batches.process_index, shards, rows, dataset_rows)


def _is_on_host(value: Any) -> bool:
    return is_numpy_array(value) or (is_readable(value) and not value.is_cuda)


def _sample(items: Any) -> list[Any] | None:
    if isinstance(items, list | tuple | range):
        return list(items[:: stride_for(len(items), _SAMPLE)])
    return items[:: stride_for(len(items), _SAMPLE)].tolist() if _is_on_host(items) else None


def _row_keys(column: Any) -> list[Any]:
    """A number for each row. There are none unless they tell the rows apart, which labels do not."""
    keys: list[Any] = []
    if type(column) in (list, tuple) and _FEWEST_ROWS <= len(column) <= _MOST_ROWS:
        keys = _item_keys([row[0] if type(row) is tuple and row else row for row in column])
    elif _is_on_host(column) and column.ndim and _FEWEST_ROWS <= len(column) <= _MOST_ROWS:
        if isinstance(column, torch.Tensor):
            keys = _number_keys(column.detach(), column.is_contiguous())
        elif column.dtype.kind in "iuf":
            keys = _number_keys(column, column.flags.c_contiguous)
    return keys if len(set(keys)) >= 0.99 * len(keys) else []


def _item_keys(items: list[Any]) -> list[Any]:
    if all(type(item) is int for item in items):
        return items
    if all(isinstance(item, str | os.PathLike) for item in items):  # Folders may differ between nodes.
        return [zlib.crc32(ascii(os.path.basename(item)).encode()) for item in items]
    if len(items) <= _MOST_TENSORS and all(is_readable(item) and not item.is_cuda for item in items):
        return [zlib.crc32(ascii(sample_of(item, 4).tolist()).encode()) for item in items]
    return []


def _number_keys(rows: Any, is_contiguous: bool) -> list[Any]:
    width = math.prod(rows.shape[1:])
    if not width or not (is_contiguous or rows.ndim <= 2):
        return []
    flat, keys = rows.reshape(len(rows), width), [0] * len(rows)
    for column in range(0, width, stride_for(width, 4)):
        values = (0 if each != each else each for each in flat[:, column].tolist())  # A NaN's hash is its address.
        keys = list(map(hash, zip(keys, values, strict=True)))
    return keys
