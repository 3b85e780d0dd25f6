"""With --device cpu: tells the script how many devices there are, and moves each framework that it imports to the CPU.

Python loads this before torch, so torch is imported only inside the hooks.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...format.settings import ProbeMessage, Settings
from .. import stacks
from ..patching import Function, wrap, wrap_if_present

RANKS_FOR_ALL_GPUS = 2


def _edit_arguments(owner: type, edit: Callable[[dict[str, Any]], None]) -> None:
    """Let `edit` change the arguments, by name, that each new `owner` is given."""
    signature = inspect.signature(vars(owner)["__init__"])

    @wrap(owner, "__init__")
    def _(create: Function, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs)
        edit(given.arguments)
        create(*given.args, **given.kwargs)


def _is_asked_by_script() -> bool:
    caller = stacks.outside_probe(sys._getframe())
    return bool(caller and stacks.is_users(caller.f_code))


class FrameworksOnCpu:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stated: set[str] = set()

    def hooks(self) -> dict[str, Callable[[ModuleType], None]]:
        return {
            "torch": self._torch,
            "torch.distributed.device_mesh": self._meshes,
            "torch.distributed.fsdp": self._fsdp,
            "torch.distributed.pipelining.stage": self._stages,
            "accelerate.state": self._accelerate,
            "accelerate.commands.launch": self._accelerate_launch,
            "transformers.training_args": self._training_arguments,
        }

    def _tell(self, text: str) -> None:
        if text not in self._stated:
            self._stated.add(text)
            self._settings.tell(ProbeMessage.NOTE, text)

    def _state(self, change: str) -> None:
        self._tell(f"--device cpu: {change}")

    def _stay_on_cpu(self, device: Any = 0) -> bool:
        """Whether `device` is a GPU. From then on, whatever the script puts on one stays on the CPU."""
        from . import cuda_on_cpu

        if is_gpu := cuda_on_cpu.is_gpu(device):
            cuda_on_cpu.enable(self._tell)
        return is_gpu

    def _torch(self, torch: Any) -> None:
        accelerator = getattr(torch, "accelerator", None)

        def count(original: Function) -> int:
            if not _is_asked_by_script():  # A library would go on to use each device.
                return original()
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or self._settings.ranks or RANKS_FOR_ALL_GPUS)
            self._state(f"device_count() is {ranks} for the script")
            return ranks

        def answer(result: Any, asks_for_gpu: bool, original: Function, *args: Any, **kwargs: Any) -> Any:
            if not _is_asked_by_script():
                return original(*args, **kwargs)
            if asks_for_gpu:
                self._stay_on_cpu()
            return result

        wrap(torch.cuda, "device_count")(count)
        wrap_if_present(accelerator, "device_count")(count)
        wrap_if_present(accelerator, "current_accelerator")(functools.partial(answer, torch.device("cpu"), False))
        for name, result in (("set_device_index", None), ("current_device_index", 0), ("synchronize", None)):
            wrap_if_present(accelerator, name)(functools.partial(answer, result, True))

        @wrap(torch.nn.Module, "to")
        def _to(move: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
            self._stay_on_cpu(args[0] if args else kwargs.get("device"))
            return move(module, *args, **kwargs)

        @wrap(torch.nn.Module, "cuda")
        def _cuda(move: Function, *args: Any, **kwargs: Any) -> Any:
            self._stay_on_cpu()
            return move(*args, **kwargs)

    def _meshes(self, module: ModuleType) -> None:
        def edit(given: dict[str, Any]) -> None:
            if self._stay_on_cpu(given.get("device_type")):
                self._state("a device mesh for 'cuda' became one for 'cpu'")
                given["device_type"] = "cpu"

        _edit_arguments(module.DeviceMesh, edit)

    def _fsdp(self, module: ModuleType) -> None:
        def edit(given: dict[str, Any]) -> None:
            self._state("FSDP's device_id became the CPU")
            given["device_id"] = sys.modules["torch"].device("cpu")
            if given.get("sync_module_states"):
                self._state("sync_module_states needs a GPU and became False, so ranks keep their own initial weights")
                given["sync_module_states"] = False

        _edit_arguments(module.FullyShardedDataParallel, edit)

    def _stages(self, module: ModuleType) -> None:
        def edit(given: dict[str, Any]) -> None:
            if self._stay_on_cpu(given.get("device")):
                given["device"] = sys.modules["torch"].device("cpu")

        _edit_arguments(module._PipelineStageBase, edit)

    def _accelerate(self, module: ModuleType) -> None:
        """Without a GPU, Accelerate makes no process group unless it is told to use the CPU."""

        def edit(given: dict[str, Any]) -> None:
            if not given.get("cpu") and not module.PartialState._shared_state:
                self._state("Accelerate's cpu=False became True")
            given["cpu"] = True
            if "nccl" in str(given.get("kwargs", {}).get("backend")):
                given["kwargs"]["backend"] = None

        def note_plugins(given: dict[str, Any]) -> None:
            for name in ("fsdp", "deepspeed"):
                if given.get(f"{name}_plugin"):
                    self._state(f"Accelerate ignores its {name}_plugin on the CPU, and uses DDP")
            edit(given)

        _edit_arguments(module.PartialState, edit)
        _edit_arguments(module.AcceleratorState, note_plugins)

    def _accelerate_launch(self, module: ModuleType) -> None:
        """Where it finds no GPU, `accelerate launch` starts one process, however many it was asked for."""

        @wrap_if_present(module, "_validate_launch_command")
        def _(validate: Function, args: Any) -> Any:
            result = validate(args)
            if (args.num_processes or 0) > 1 and not (
                args.multi_gpu or args.cpu or args.use_fsdp or args.use_deepspeed
            ):
                self._state(f"accelerate launch starts its {args.num_processes} processes as with --multi_gpu")
                args.multi_gpu = True
            return result

    def _training_arguments(self, module: ModuleType) -> None:
        @wrap(module.TrainingArguments, "__post_init__")
        def _(check: Function, arguments: Any) -> None:
            if hasattr(arguments, "use_cpu") and not arguments.use_cpu:
                self._state("TrainingArguments' use_cpu=False became True")
                arguments.use_cpu = True
            if arguments.tf32:
                self._state("tf32=True became None")
                arguments.tf32 = None
            check(arguments)
