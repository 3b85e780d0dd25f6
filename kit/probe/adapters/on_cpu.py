"""What the adapters need to move a framework to the CPU, and to state each change, under --device cpu."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ...format.settings import ProbeMessage, Settings
from ..patching import Function, wrap

RANKS_FOR_ALL_GPUS = 2


def edit_arguments(owner: type, edit: Callable[[dict[str, Any]], None]) -> None:
    """Let `edit` change the arguments, by name, that each new `owner` is given."""
    signature = inspect.signature(vars(owner)["__init__"])

    @wrap(owner, "__init__")
    def _(create: Function, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs)
        edit(given.arguments)
        create(*given.args, **given.kwargs)


class CpuChanges:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._stated: set[str] = set()

    def _tell(self, text: str) -> None:
        if text not in self._stated:
            self._stated.add(text)
            self.settings.tell(ProbeMessage.NOTE, text)

    def state(self, change: str) -> None:
        self._tell(f"--device cpu: {change}")

    def stay_on_cpu(self, device: Any = 0) -> bool:
        """Whether `device` is a GPU. From then on, whatever the script puts on one stays on the CPU."""
        from . import cuda_on_cpu

        if is_gpu := cuda_on_cpu.is_gpu(device):
            cuda_on_cpu.enable(self._tell)
        return is_gpu
