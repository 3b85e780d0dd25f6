"""Hashes of batches and of random generators' states: equal where those are equal, and good for nothing else."""

from __future__ import annotations

import dataclasses
import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .readback import Numbers, Readback, is_readable, sample_of, stride_for

_SAMPLE, _MOST_PARTS, _DEEPEST = 512, 64, 6


def digest_of(value: Any) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def is_numpy_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype.kind in "biufSU"


class BatchDigest:
    """`text` is set once the device has delivered. It stays empty if some part of the batch cannot be looked into."""

    def __init__(self, batch: Any, readback: Readback) -> None:
        self.text = ""
        self.largest = 0  # the elements of its largest tensor
        self._tensors: list[Any] = []
        self._others: list[Any] = []
        if self._collect(batch, 0) and (self._tensors or self._others):
            readback.read(self._tensors, self._finish)
        self._tensors = []

    def _collect(self, part: Any, depth: int) -> bool:
        # Plain numbers are left out: a batch's index varies even where its data never does.
        if part is None or isinstance(part, int | float) or len(self._tensors) + len(self._others) >= _MOST_PARTS:
            return True
        if isinstance(part, torch.Tensor):
            if not is_readable(part):
                return False
            self._tensors.append(sample_of(part, _SAMPLE))
            self.largest = max(self.largest, part.numel())
        elif isinstance(part, str | bytes):
            self._others.append(part[:: stride_for(len(part), _SAMPLE)])
        elif is_numpy_array(part):
            self._others.append(part.flat[:: stride_for(part.size, _SAMPLE)].tolist())
            self.largest = max(self.largest, part.size)
        else:
            inner = _contents(part)
            return depth < _DEEPEST and inner is not None and all(self._collect(each, depth + 1) for each in inner)
        return True

    def _finish(self, numbers: list[Numbers]) -> None:
        self.text, self._others = digest_of((numbers, self._others)), []


def _contents(container: Any) -> list[Any] | None:
    """By way of its storage, since a container's own methods may load or decode something."""
    if isinstance(container, list | tuple):
        return list(container[:_MOST_PARTS])
    if isinstance(container, dict):
        return list(dict.values(container))
    if isinstance(container, Mapping) or dataclasses.is_dataclass(container):
        return list(vars(container).values()) if hasattr(container, "__dict__") else None
    return None


def generator_states(gpu: int | None) -> tuple[str, str, str, str]:
    """Those of `ForwardEntry.generators`. A GPU's generator lives on the host."""
    python, numpy = sys.modules.get("random"), sys.modules.get("numpy.random")
    numpy_state = numpy.get_state(legacy=False)["state"] if numpy else {}
    return (
        digest_of(hash(tuple(torch.default_generator.get_state().tolist()))),
        "" if gpu is None else digest_of(torch.cuda.default_generators[gpu].get_state().tolist()),
        digest_of(hash(python.getstate()[1])) if python else "",
        digest_of([each.tobytes() if is_numpy_array(each) else each for each in numpy_state.values()]),
    )
