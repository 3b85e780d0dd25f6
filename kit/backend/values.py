"""Logged numbers: how they are held, moved off a device, and reduced."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")
EMPTY_TOTAL = {"mean": 0.0, "sum": 0.0, "min": math.inf, "max": -math.inf}


class Share(NamedTuple):
    """One rank's part of a value. For a mean, `total` is already multiplied by `weight`."""

    total: float
    weight: float
    wide: bool
    """Whether the result is shown as float64."""


class OnDevice:
    """A value that is still on an accelerator. Reading it would stall the host, so values are fetched together."""

    __slots__ = ("_computed", "number", "tensor")

    def __init__(self, tensor: Tensor, shared: bool) -> None:
        dtype = torch.float64 if is_wide(tensor.dtype) else torch.float32
        self.tensor = tensor.detach().reshape(()).to(dtype, copy=True)
        self.number: float | None = None
        self._computed = torch.cuda.current_stream(tensor.device).record_event() if shared and tensor.is_cuda else None

    def fetch_from_thread(self) -> float:
        if self.number is not None:
            return self.number
        if self._computed is None:
            return self.tensor.item()
        # The training stream may be stuck behind a collective that waits for the rank that is asking.
        self._computed.synchronize()
        with torch.cuda.stream(torch.cuda.Stream(self.tensor.device)):
            return self.tensor.item()


def is_wide(dtype: torch.dtype | None) -> bool:
    """Whether Lightning shows a value of this dtype as float64. None stands for a Python number."""
    return dtype is torch.float64 or (dtype is not torch.float32 and torch.get_default_dtype() is torch.float64)


def fetch(values: Iterable[OnDevice]) -> None:
    """Fill in `number`, with one copy for each device."""
    by_device: dict[torch.device, list[OnDevice]] = {}
    for value in values:
        if value.number is None:
            by_device.setdefault(value.tensor.device, []).append(value)
    for waiting in by_device.values():
        for value, number in zip(waiting, torch.stack([value.tensor for value in waiting]).tolist(), strict=True):
            value.number = number


def fold(reduce: str, total: float, value: float) -> float:
    if reduce == "min":
        return value if value < total or value != value else total
    if reduce == "max":
        return value if value > total or value != value else total
    return total + value


def combine(reduce: str, shares: Sequence[Share]) -> tuple[float, bool]:
    """The value of a key over the ranks that logged it, and whether it is wide."""
    total = shares[0].total
    for share in shares[1:]:
        total = fold(reduce, total, share.total)
    if reduce == "mean":
        weight = sum(share.weight for share in shares)
        total = total / weight if weight else math.nan
    return total, any(share.wide for share in shares)


def as_tensor(number: float, wide: bool, device: torch.device) -> Tensor:
    return torch.tensor(number, dtype=torch.float64 if wide else torch.float32, device=device)


def as_tensors(numbers: list[float], wide: bool, device: torch.device) -> Sequence[Tensor]:
    return torch.tensor(numbers, dtype=torch.float64 if wide else torch.float32, device=device).unbind()
