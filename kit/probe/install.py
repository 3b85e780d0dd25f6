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
from .heartbeat import HeartbeatThread
from .patching import ImportHooks
from .recorder import Recorder

if TYPE_CHECKING:
    from .adapters.loops import Loops
    from .adapters.values import Values
    from .training.watch import TrainingWatch


class Probe:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recorder = Recorder(settings)
        self._heartbeat = HeartbeatThread(self._recorder)
        self._failures = Failures(self._recorder, self._heartbeat.catch_up)

    def install(self) -> None:
        recorder = self._recorder
        if (rank := rank_from_environment()) is not None:
            self._settings.route_output(rank)
        recorder.on_open += [self._heartbeat.start, self._failures.arm_faulthandler]
        self._failures.install()
        os.register_at_fork(after_in_child=recorder.forget)
        os.register_at_fork(after_in_child=self._failures.forget)
        # Registered first, so they run last: the script's own exit handlers may still issue collectives.
        atexit.register(recorder.guarded(self._heartbeat.stop))
        atexit.register(recorder.end_training, is_exit=True)
        atexit.register(self._failures.at_exit)
        hooks = {
            "multiprocessing.process": self._failures.watch_processes,
            "torch.distributed.distributed_c10d": self._watch_torch,
            "torch.distributed._symmetric_memory": self._watch_symmetric_memory,
            "torch.utils.data": lambda module: self._training.watch_data(module),
            "accelerate.accelerator": lambda module: self._training.watch_logger(module.Accelerator, "log"),
            "lightning.fabric.fabric": lambda module: self._training.watch_logger(module.Fabric, "log_dict"),
            "lightning_fabric.fabric": lambda module: self._training.watch_logger(module.Fabric, "log_dict"),
            "torchmetrics.metric": self._watch_metrics,
            "lightning.pytorch": self._watch_trainer,
            "pytorch_lightning": self._watch_trainer,
            "lightning.fabric": self._override_hardware,
            "lightning_fabric": self._override_hardware,
        }
        ImportHooks({name: recorder.guarded(hook) for name, hook in hooks.items()}).install()

    @functools.cached_property
    def _logging(self) -> tuple[Loops, Values]:
        from .adapters.loops import Loops
        from .adapters.observer import BackendObserver
        from .adapters.values import Values

        loops, values = Loops(self._recorder), Values(self._recorder)
        self._heartbeat.chores.append(values.flush)
        observer = BackendObserver(self._recorder, loops, values, self._failures)
        vars(sys.modules["_ranktrace"])["backend_observer"] = observer
        return loops, values

    @functools.cached_property
    def _training(self) -> TrainingWatch:
        from .training.watch import TrainingWatch

        training = TrainingWatch(self._recorder)
        self._heartbeat.chores.append(training.flush)
        return training

    def _watch_torch(self, module: ModuleType) -> None:
        from .capture.group_life import GroupLife

        if self._settings.device == "cpu":
            from .adapters.overrides import Overrides

            Overrides(self._settings).watch_torch(module)
        GroupLife(self._recorder, self._heartbeat, self._failures).watch(module)

    def _watch_symmetric_memory(self, module: ModuleType) -> None:
        from .capture.blind_spots import watch_symmetric_memory

        watch_symmetric_memory(self._recorder, module)

    def _watch_metrics(self, module: ModuleType) -> None:
        from .adapters.torchmetrics import watch_metrics

        watch_metrics(module, self._recorder, *self._logging)

    def _watch_trainer(self, module: ModuleType) -> None:
        from .adapters import lightning_setup
        from .adapters.lightning import LightningAdapter

        self._override_hardware(module)
        if self._settings.fix:
            lightning_setup.add_fixed_backend(module.__name__)
        LightningAdapter(module.__name__, self._recorder, *self._logging, self._failures).watch()

    def _override_hardware(self, module: ModuleType) -> None:
        if self._settings.ranks or self._settings.device != "auto":
            from .adapters.overrides import Overrides

            Overrides(self._settings).watch_lightning(module.__name__)


def install() -> None:
    Probe(Settings.from_environment()).install()
