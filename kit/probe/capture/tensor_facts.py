"""Stands in for a tensor whose attributes cannot be read without the script's code: a subclass's, or under a mode."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

_C: Any = torch._C
_NATIVE = _C._TensorBase
_function_modes = getattr(_C, "_len_torch_function_stack", int)  # Torch 1.12 has no stack of modes.


class TensorFacts:
    def __init__(self, tensor: Any) -> None:
        self.storage_id = 0
        with _C.DisableTorchFunction():
            self.dtype, self.shape, self.device = (
                vars(_NATIVE)[name].__get__(tensor) for name in ("dtype", "shape", "device")
            )
            with contextlib.suppress(AttributeError, RuntimeError):  # torch 1, or a sparse tensor
                self.storage_id = _NATIVE.untyped_storage(tensor)._cdata
        self.is_cpu, self.is_cuda = self.device.type == "cpu", self.device.type == "cuda"

    def numel(self) -> int:
        return math.prod(self.shape)


def readable(tensors: list[Any]) -> list[Any]:
    for tensor in tensors:
        if (type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter) or _function_modes():
            return [TensorFacts(tensor) for tensor in tensors]
    return tensors
