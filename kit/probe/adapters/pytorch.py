"""torch itself: names the parameters that DDP finds unused, and moves devices, groups and meshes to the CPU."""

from __future__ import annotations

import functools
import os
import re
import sys
import traceback
from types import ModuleType
from typing import Any

from ...format.loops import UnusedEntry
from .. import inert, stacks
from ..patching import Function, wrap, wrap_if_present
from ..recorder import OpenTrace
from .adapter import Adapter, ProbeParts
from .on_cpu import RANKS_FOR_ALL_GPUS, CpuChanges, edit_arguments

# The error is a plain RuntimeError, and its text is the only place where the reducer tells.
_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([ \d]+)")


def _watch_unused_parameters(parts: ProbeParts, module: ModuleType) -> None:
    """DDP gives only their indices."""
    from .. import inert_torch

    # Kept from the start, since freezing a parameter later is one way to get the error.
    names_of: inert.Notes[list[str]] = inert.Notes()

    @parts.recorder.guarded
    def remember(wrapper: Any, parameters: list[Any]) -> None:
        named = inert_torch.named_parameters(inert_torch.child(wrapper, "module"))
        names = {id(parameter): name for name, parameter in named}
        names_of.set(wrapper, [names.get(id(parameter), "") for parameter in parameters])

    @wrap_if_present(module.DistributedDataParallel, "_build_debug_param_to_name_mapping")
    def _(build: Function, wrapper: Any, parameters: list[Any]) -> Any:
        remember(wrapper, parameters)
        return build(wrapper, parameters)

    def name_unused(error: BaseException, trace: OpenTrace) -> None:
        message = inert.text(error.args[0]) if type(error) is RuntimeError and error.args else None
        if not (found := _INDICES.search(message or "")):
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is vars(module)]
        wrapper = frames[-1].f_locals.get("self") if frames else None
        names = names_of.get(wrapper) or []
        if unused := tuple(names[index] for index in map(int, found[1].split()) if index < len(names)):
            trace.table.add_once(UnusedEntry(unused))

    parts.failures.on_error.append(name_unused)


def _is_asked_by_script() -> bool:
    caller = stacks.outside_probe(sys._getframe())
    return bool(caller and stacks.is_users(caller.f_code))


def _devices_on_cpu(cpu: CpuChanges, torch: Any) -> None:
    accelerator = getattr(torch, "accelerator", None)

    def count(original: Function) -> int:
        if not _is_asked_by_script():  # A library would go on to use each device.
            return original()
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or cpu.settings.ranks or RANKS_FOR_ALL_GPUS)
        cpu.state(f"device_count() is {ranks} for the script")
        return ranks

    def answer(result: Any, asks_for_gpu: bool, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not _is_asked_by_script():
            return original(*args, **kwargs)
        if asks_for_gpu:
            cpu.stay_on_cpu()
        return result

    wrap(torch.cuda, "device_count")(count)
    wrap_if_present(accelerator, "device_count")(count)
    wrap_if_present(accelerator, "current_accelerator")(functools.partial(answer, torch.device("cpu"), False))
    for name, result in (("set_device_index", None), ("current_device_index", 0), ("synchronize", None)):
        wrap_if_present(accelerator, name)(functools.partial(answer, result, True))
    _modules_on_cpu(cpu, torch)


def _modules_on_cpu(cpu: CpuChanges, torch: Any) -> None:
    @wrap(torch.nn.Module, "to")
    def _to(move: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
        cpu.stay_on_cpu(args[0] if args else kwargs.get("device"))
        return move(module, *args, **kwargs)

    @wrap(torch.nn.Module, "cuda")
    def _cuda(move: Function, *args: Any, **kwargs: Any) -> Any:
        cpu.stay_on_cpu()
        return move(*args, **kwargs)


def _groups_on_cpu(cpu: CpuChanges, module: ModuleType) -> None:
    """A group that asks for NCCL gets Gloo."""

    def use_gloo(backend_at: int, create: Function, *args: Any, **kwargs: Any) -> Any:
        backend = args[backend_at] if len(args) > backend_at else kwargs.get("backend")
        if "nccl" in str(backend).lower():
            cpu.state(f"backend={str(backend)!r} became 'gloo'")
            cpu.stay_on_cpu()
            if len(args) > backend_at:
                args = (*args[:backend_at], "gloo", *args[backend_at + 1 :])
            else:
                kwargs["backend"] = "gloo"
            kwargs.pop("pg_options", None)
        kwargs.pop("device_id", None)
        return create(*args, **kwargs)

    wrap(module, "init_process_group")(functools.partial(use_gloo, 0))
    wrap(module, "new_group")(functools.partial(use_gloo, 2))

    @wrap(sys.modules["torch"].cuda, "set_device")
    def _(original: Function, device: Any) -> None:
        cpu.stay_on_cpu()


def _meshes_on_cpu(cpu: CpuChanges, module: ModuleType) -> None:
    def edit(given: dict[str, Any]) -> None:
        if cpu.stay_on_cpu(given.get("device_type")):
            cpu.state("a device mesh for 'cuda' became one for 'cpu'")
            given["device_type"] = "cpu"

    edit_arguments(module.DeviceMesh, edit)


PYTORCH = Adapter(
    on_import={"torch.nn.parallel.distributed": _watch_unused_parameters},
    on_cpu={
        "torch.distributed.distributed_c10d": _groups_on_cpu,
        "torch": _devices_on_cpu,
        "torch.distributed.device_mesh": _meshes_on_cpu,
    },
)
