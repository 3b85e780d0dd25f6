"""Fingerprints a fixed sample of each of a replica's parameters."""

from __future__ import annotations

import functools
import math
import operator
import time
import zlib
from collections.abc import Set
from typing import Any

from ...format.training import Membership, ParameterEntry
from ..recorder import OpenTrace
from .readback import Numbers, Readback, is_readable, sample_of

_SAMPLE, _MOST_PARAMETERS = 32, 4096
# A plain sum would miss a softmax layer, whose weights keep their sum however they drift.
_PROJECTIONS = [[math.sqrt(2) * math.sin(phase + 1.7 * at * at) for at in range(_SAMPLE)] for phase in (1, 2.5)]


class WeightChecks:
    """It keeps neither a parameter nor a weak reference to one, which torch.utils.swap_tensors would refuse."""

    def __init__(self, trace: OpenTrace, readback: Readback, replica: int, name: str, wrapper: Any) -> None:
        """`name` is the same for all replicas of the module."""
        self._trace, self._readback, self._replica, self._name = trace, readback, replica, name
        self._ignored = set(wrapper.parameters_to_ignore)
        self._when_wrapped = {
            id(each): Membership.TRAINED if each.requires_grad else Membership.FROZEN
            for each in wrapper.module.parameters()
        }
        self._ids: dict[tuple[str, Membership], int] = {}
        self._previous: dict[int, Numbers] = {}

    def frozen(self, module: Any) -> list[Any]:
        return [each for each in module.parameters() if self._when_wrapped.get(id(each)) is Membership.FROZEN]

    def check(self, module: Any, optimized: Set[int], point: tuple[int, int, int]) -> None:
        """`optimized` are the ids of the optimizers' parameters, if any are known. The others may be an average."""
        ids, samples = [], []
        for name, parameter in module.named_parameters():
            was = self._when_wrapped.get(id(parameter), Membership.ABSENT)
            is_trained = parameter.requires_grad or was is Membership.TRAINED
            if not is_trained or name in self._ignored or (optimized and id(parameter) not in optimized):
                continue
            if is_readable(parameter) and parameter.is_floating_point():
                number = self._ids.get((name, was))
                if number is None and (number := self._add(name, was, parameter)) is None:
                    break
                ids.append(number)
                samples.append(sample_of(parameter, _SAMPLE))
        self._readback.read(samples, functools.partial(self._write, point, time.time_ns(), ids))

    def _add(self, name: str, was: Membership, parameter: Any) -> int | None:
        table = self._trace.table
        if len(self._ids) >= _MOST_PARAMETERS or table.is_full(ParameterEntry):
            table.note_limit("too many parameters: the later ones were not compared between replicas")
            return None
        dtype = str(parameter.dtype).removeprefix("torch.")
        self._ids[name, was] = table.add(ParameterEntry(self._replica, name, parameter.numel(), dtype, was))
        return self._ids[name, was]

    def _write(self, point: tuple[int, int, int], now: int, ids: list[int], samples: list[Numbers]) -> None:
        writer, projections = self._trace.writer, []
        with self._trace.lock:
            for number, sample in zip(ids, samples, strict=True):
                first, second = (sum(map(operator.mul, each, sample)) for each in _PROJECTIONS)
                previous = self._previous.get(number, sample)
                moved = math.dist(sample, previous) if len(previous) == len(sample) else 0.0
                writer.weights.append(self._replica, *point, number, now, first, second, math.hypot(*sample), moved)
                self._previous[number] = sample
                projections.append(first if first == first else 0.0)
            writer.brief_check(zlib.crc32(f"{self._name} {point[:2]}".encode()), hash(tuple(projections)) & 0xFFFFFFFF)
