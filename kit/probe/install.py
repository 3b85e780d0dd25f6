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
from .sampling import Sampler
from .stack_requests import StackRequests

if TYPE_CHECKING:
    from .adapters.loops import Loops
    from .adapters.steps import OptimizerSteps
    from .adapters.values import Values
    from .training.watch import TrainingWatch


class Probe:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recorder = Recorder(settings)
        self._sampler = Sampler()
        self._heartbeat = HeartbeatThread(self._recorder, self._sampler)
        self._failures = Failures(self._recorder, self._sampler, self._heartbeat.catch_up)

    def install(self) -> None:
        recorder = self._recorder
        stack_requests = StackRequests(recorder)
        if (rank := rank_from_environment()) is not None:
            self._settings.route_output(rank)
        recorder.on_open += [self._heartbeat.start, stack_requests.arm]
        self._heartbeat.chores.append(self._settings.flush_output_if_asked)
        self._failures.install()
        os.register_at_fork(after_in_child=recorder.forget)
        os.register_at_fork(after_in_child=self._failures.forget)
        os.register_at_fork(after_in_child=self._sampler.forget)
        # Registered first, so they run last: the script's own exit handlers may still issue collectives.
        atexit.register(recorder.guarded(self._heartbeat.stop))
        atexit.register(recorder.end_training, is_exit=True)
        atexit.register(self._failures.at_exit)
        hooks = {
            "multiprocessing.process": self._failures.watch_processes,
            "torch.distributed.distributed_c10d": self._watch_torch,
            "torch.distributed._symmetric_memory": self._watch_symmetric_memory,
            "torch.utils.data": lambda module: self._training.watch_data(module),
            "torch.nn.parallel.distributed": self._watch_ddp,
            "torch.distributed.fsdp": self._watch_fsdp,
            "torch.distributed.pipelining": self._watch_pipelines,
            "accelerate.accelerator": self._watch_accelerate,
            "transformers.trainer": self._watch_hugging_face,
            "lightning.fabric.fabric": lambda module: self._training.watch_logger(module.Fabric, "log_dict"),
            "lightning_fabric.fabric": lambda module: self._training.watch_logger(module.Fabric, "log_dict"),
            "torchmetrics.metric": self._watch_metrics,
            "lightning.pytorch": self._watch_trainer,
            "pytorch_lightning": self._watch_trainer,
            "lightning.fabric": self._override_hardware,
            "lightning_fabric": self._override_hardware,
        }
        ImportHooks({name: recorder.guarded(hook) for name, hook in hooks.items()}).install()
        ImportHooks({"multiprocessing.process": recorder.guarded(stack_requests.watch_workers)}).install()
        if self._settings.device == "cpu":
            from .adapters.frameworks_on_cpu import FrameworksOnCpu

            on_cpu = FrameworksOnCpu(self._settings).hooks()
            ImportHooks({name: recorder.guarded(hook) for name, hook in on_cpu.items()}).install()

    @functools.cached_property
    def _loops(self) -> Loops:
        from .adapters.loops import Loops

        return Loops(self._recorder)

    @functools.cached_property
    def _steps(self) -> OptimizerSteps:
        from .adapters.steps import OptimizerSteps

        return OptimizerSteps(self._recorder)

    @functools.cached_property
    def _logging(self) -> tuple[Loops, Values]:
        from .adapters.observer import BackendObserver
        from .adapters.values import Values

        loops, values = self._loops, Values(self._recorder)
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

    def _watch_ddp(self, module: ModuleType) -> None:
        from .adapters.ddp import watch_unused_parameters

        watch_unused_parameters(module, self._recorder, self._failures)

    def _watch_fsdp(self, module: ModuleType) -> None:
        from .adapters.fsdp import watch_fsdp

        watch_fsdp(self._recorder, self._steps)

    def _watch_pipelines(self, module: ModuleType) -> None:
        from .adapters.pipelining import watch_schedules

        watch_schedules(self._recorder, self._steps)

    def _watch_accelerate(self, module: ModuleType) -> None:
        from .adapters.accelerate import watch_accelerator

        self._training.watch_logger(module.Accelerator, "log")
        watch_accelerator(module.Accelerator, self._recorder, self._steps)

    def _watch_hugging_face(self, module: ModuleType) -> None:
        from .adapters.hugging_face import HuggingFaceAdapter

        HuggingFaceAdapter(self._recorder, self._loops).watch(module)

    def _watch_metrics(self, module: ModuleType) -> None:
        from .adapters.torchmetrics import watch_metrics

        watch_metrics(module, self._recorder, *self._logging)

    def _watch_trainer(self, module: ModuleType) -> None:
        from .adapters import lightning_setup
        from .adapters.lightning import LightningAdapter
        from .adapters.steering import watch_lightning_steering

        self._override_hardware(module)
        if self._settings.fix:
            lightning_setup.add_fixed_backend(module.__name__)
        LightningAdapter(module.__name__, self._recorder, *self._logging, self._failures).watch()
        watch_lightning_steering(module.__name__, self._recorder)

    def _override_hardware(self, module: ModuleType) -> None:
        if self._settings.ranks or self._settings.device != "auto":
            from .adapters.overrides import Overrides

            Overrides(self._settings).watch_lightning(module.__name__)


def install() -> None:
    Probe(Settings.from_environment()).install()
