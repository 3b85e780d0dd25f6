"""Lets a script that names CUDA devices run on the CPU. It is switched on only once the script asks for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..patching import Function, wrap

_modes: list[Any] = []


def is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _on_cpu(device: Any) -> Any:
    return torch.device("cpu") if is_gpu(device) else device


def _call_on_cpu(function: Function, args: tuple, kwargs: Any) -> Any:
    kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
    if name in ("cuda", "pin_memory"):
        return args[0]
    if name == "to" and len(args) > 1:
        args = (args[0], _on_cpu(args[1]), *args[2:])
    elif name == "_parse_to" and args:
        args = (_on_cpu(args[0]), *args[1:])
    if "device" in kwargs:
        kwargs["device"] = _on_cpu(kwargs["device"])
    return function(*args, **kwargs)


def enable(state: Callable[[str], None]) -> None:
    if _modes:
        return
    state("--device cpu: tensors and modules that the script puts on a GPU stay on the CPU")

    class StayOnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Function, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            return _call_on_cpu(function, args, kwargs)

    _modes.append(StayOnCpu)
    if hasattr(StayOnCpu, "__enter__"):  # torch 1.12 has no way to leave a mode on.
        StayOnCpu().__enter__()
    for name, result in (("set_device", None), ("synchronize", None), ("current_device", 0)):
        setattr(torch.cuda, name, lambda *args, result=result, **kwargs: result)

    @wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
    def _(create: Function, ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        for name in ("device_ids", "output_device"):
            kwargs.pop(name, None)
        create(ddp, module, None, None, *args[2:], **kwargs)
