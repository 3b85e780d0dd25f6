"""Puts the probe together. It runs at the start of every Python process of a job, so it imports torch only later."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from ..format.settings import Settings, rank_from_environment
from .failures import Failures
from .patching import ImportHooks
from .pulse import Pulse
from .recorder import Recorder

if TYPE_CHECKING:
    from .lightning_internals import LightningWatcher


class Probe:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recorder = Recorder(settings)
        self._pulse = Pulse(self._recorder)
        self._failures = Failures(self._recorder)

    def install(self) -> None:
        recorder = self._recorder
        if (rank := rank_from_environment()) is not None:
            self._settings.route_output(rank)
        recorder.on_open += [self._pulse.start, self._failures.arm_faulthandler]
        self._failures.install()
        os.register_at_fork(after_in_child=recorder.forget)
        # Registered first, so they run last: the script's own exit handlers may still issue collectives.
        atexit.register(recorder.guarded(self._pulse.stop))
        atexit.register(self._failures.at_exit)
        hooks = {
            "multiprocessing.process": self._failures.watch_processes,
            "torch.distributed.distributed_c10d": self._watch_torch,
            "torchmetrics.metric": lambda module: self._lightning.watch_metrics(module),
            "lightning.pytorch": self._watch_trainer,
            "pytorch_lightning": self._watch_trainer,
            "lightning.fabric": self._override_hardware,
            "lightning_fabric": self._override_hardware,
        }
        ImportHooks({name: recorder.guarded(hook) for name, hook in hooks.items()}).install()

    @functools.cached_property
    def _lightning(self) -> LightningWatcher:
        from .lightning_internals import LightningWatcher
        from .loops import Loops
        from .observer import BackendObserver
        from .values import Values

        loops, values = Loops(self._recorder), Values(self._recorder)
        self._pulse.chores.append(values.flush)
        observer = BackendObserver(self._recorder, loops, values, self._failures)
        vars(sys.modules["_ranktrace"])["backend_observer"] = observer
        return LightningWatcher(self._recorder, loops, values, self._failures)

    def _watch_torch(self, module: ModuleType) -> None:
        from .groups import Groups

        if self._settings.device == "cpu":
            from .overrides import Overrides

            Overrides(self._settings).watch_torch(module)
        Groups(self._recorder, self._pulse, self._failures).watch(module)

    def _watch_trainer(self, module: ModuleType) -> None:
        from . import lightning_internals

        self._override_hardware(module)
        if self._settings.fix:
            lightning_internals.add_fixed_backend(module.__name__)
        self._lightning.watch(module.__name__)

    def _override_hardware(self, module: ModuleType) -> None:
        if self._settings.ranks or self._settings.device != "auto":
            from .overrides import Overrides

            Overrides(self._settings).watch_lightning(module.__name__)


def install() -> None:
    Probe(Settings.from_environment()).install()
