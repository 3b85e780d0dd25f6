"""Puts the probe together. It runs at the start of every Python process of a job, so it imports torch only later."""

from __future__ import annotations

import atexit
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

from ..format.settings import Settings, rank_from_environment
from .adapters import ADAPTERS
from .adapters.adapter import ProbeParts
from .adapters.on_cpu import CpuChanges
from .failures import Failures
from .heartbeat import HeartbeatThread
from .patching import ImportHooks
from .recorder import Recorder
from .sampling import Sampler
from .stack_requests import StackRequests

# A module's name, and what to do once the script has imported it.
_Hook = tuple[str, Callable[[ModuleType], None]]


class Probe:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recorder = Recorder(settings)
        self._sampler = Sampler()
        self._heartbeat = HeartbeatThread(self._recorder, self._sampler)
        self._failures = Failures(self._recorder, self._sampler, self._heartbeat.catch_up)
        self._parts = ProbeParts(settings, self._recorder, self._heartbeat, self._failures)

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
        if self._settings.device == "cpu":  # First, so that the probe's other wrappers are outside these.
            self._install_hooks(self._cpu_hooks())
        own_hooks: list[_Hook] = [
            ("multiprocessing.process", self._failures.watch_processes),
            ("multiprocessing.process", stack_requests.watch_workers),
            ("torch.distributed.distributed_c10d", self._watch_torch),
            ("torch.distributed._symmetric_memory", self._watch_symmetric_memory),
            ("torch.utils.data", lambda module: self._parts.training.watch_data(module)),
        ]
        self._install_hooks([*own_hooks, *self._adapter_hooks()])

    def _install_hooks(self, hooks: Iterable[_Hook]) -> None:
        by_module: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)
        for name, hook in hooks:
            by_module[name].append(self._recorder.guarded(hook))

        def run_hooks(name: str, module: ModuleType) -> None:
            for hook in by_module[name]:
                hook(module)

        ImportHooks({name: functools.partial(run_hooks, name) for name in by_module}).install()

    def _cpu_hooks(self) -> Iterator[_Hook]:
        cpu = CpuChanges(self._settings)
        for adapter in reversed(ADAPTERS):
            for name, hook in adapter.on_cpu.items():
                yield name, functools.partial(hook, cpu)

    def _adapter_hooks(self) -> Iterator[_Hook]:
        for adapter in reversed(ADAPTERS):
            for name, logger in adapter.loggers.items():
                yield name, functools.partial(self._watch_logger, *logger)
            for name, hook in adapter.on_import.items():
                yield name, functools.partial(hook, self._parts)

    def _watch_logger(self, class_name: str, method: str, module: ModuleType) -> None:
        self._parts.training.watch_logger(getattr(module, class_name), method)

    def _watch_torch(self, module: ModuleType) -> None:
        from .capture.group_life import GroupLife

        GroupLife(self._recorder, self._heartbeat, self._failures).watch(module)

    def _watch_symmetric_memory(self, module: ModuleType) -> None:
        from .capture.blind_spots import watch_symmetric_memory

        watch_symmetric_memory(self._recorder, module)


def install() -> None:
    Probe(Settings.from_environment()).install()
