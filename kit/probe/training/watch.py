"""Wraps DDP, optimizers, data loaders and loggers. A fault here ends the fingerprints, and nothing else."""

from __future__ import annotations

import functools
import sys
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ...format.frames import Frame
from .. import stacks
from ..blame import is_device_fault
from ..capture import torch_internals
from ..patching import Function, wrap, wrap_if_present
from ..recorder import OpenTrace, Recorder
from . import internals, lines
from .datasets import Datasets
from .follower import TrainingFollower
from .lines import ByIdentity

_PASS = "_ranktrace_pass"  # on a data loader's iterator


class TrainingWatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._datasets = Datasets()
        self._loaders_made_at: ByIdentity[Frame | None] = ByIdentity()  # also by dataset: frameworks remake loaders
        self._follower: TrainingFollower | None = None
        self._is_watching_models = False
        recorder.on_open.append(self._start)
        recorder.on_training_end.append(self._end)

    def _start(self, trace: OpenTrace) -> None:
        self._follower = None
        if torch.distributed.is_available() and not trace.is_solo:
            self._follower = TrainingFollower(self._recorder, trace, self._datasets)
            if not self._is_watching_models:
                self._is_watching_models = True
                self._carefully(lambda follower: self._watch_models())

    def _carefully(self, action: Callable[..., Any], *args: Any) -> Any:
        """`action(follower, *args)`, if this process is a rank that is being followed."""
        follower = self._follower
        if follower is None or follower.trace is not self._recorder.trace:
            return None
        try:
            return action(follower, *args)
        except Exception as error:
            if stacks.came_from_signal_handler(error):
                raise
            self._follower = None
            if not is_device_fault(error):  # The script meets that by itself.
                reason = (
                    f"weights, batches and step times were not followed to the end ({type(error).__name__}: {error})"
                )
                self._recorder.guarded(follower.trace.table.note_limit)(reason[:300])
            return None

    def flush(self) -> None:
        self._carefully(lambda follower: follower.readback.flush())

    def _end(self, module: Any, is_exit: bool) -> None:
        self._carefully(TrainingFollower.finish, module, not is_exit)

    def _watch_models(self) -> None:
        carefully, reducer = self._carefully, torch_internals.c10d().Reducer
        self._recorder.on_forward.append(functools.partial(carefully, TrainingFollower.forward))

        @wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
        def _wrap(initialize: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
            initialize(wrapper, *args, **kwargs)
            carefully(TrainingFollower.wrapped, wrapper)
            reducer_id = id(getattr(wrapper, "reducer", None))
            weakref.finalize(wrapper, carefully, TrainingFollower.wrapper_freed, reducer_id).atexit = False

        @wrap(torch.distributed, "_register_comm_hook")
        def _hook(register: Function, reducer: Any, state: Any, comm_hook: Any) -> None:
            register(reducer, state, comm_hook)
            carefully(TrainingFollower.hook_registered, reducer, comm_hook)

        prepare = reducer.prepare_for_backward

        @functools.wraps(prepare)
        def after_forward(*args: Any) -> Any:
            carefully(TrainingFollower.expect_gradients, args[0], sys._getframe(1))
            return prepare(*args)

        def after_update(optimizer: Any, *_: Any) -> None:
            if not torch_internals.is_compiling():
                carefully(TrainingFollower.updated, optimizer)

        torch_internals.never_inline(after_forward)
        reducer.prepare_for_backward = after_forward
        internals.after_each_optimizer_step(after_update)
        for scheduler in internals.scheduler_classes():

            @wrap(scheduler, "step")
            def _schedule(step: Function, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
                if not torch_internals.is_compiling():
                    carefully(TrainingFollower.scheduled, scheduler)
                return step(scheduler, *args, **kwargs)

    def watch_data(self, data: ModuleType) -> None:
        """`data` is torch.utils.data. Loaders are often made before the process becomes a rank."""
        recorder, datasets = self._recorder, self._datasets
        users_line = recorder.guarded(lines.users_line)
        for kind in (data.DistributedSampler, data.Subset):

            @wrap(kind, "__init__")
            def _make(initialize: Function, made: Any, *args: Any, **kwargs: Any) -> None:
                initialize(made, *args, **kwargs)
                datasets.made_at.set(made, users_line())

        @wrap(data.DataLoader, "__init__")
        def _make_loader(initialize: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
            initialize(loader, *args, **kwargs)
            line = users_line()
            if isinstance(getattr(loader, "dataset", None), data.Dataset):
                if internals.is_remaking_loader():
                    line = self._loaders_made_at.get(loader.dataset) or line
                self._loaders_made_at.set(loader.dataset, line)
            self._loaders_made_at.set(loader, line)

        @wrap(data.DistributedSampler, "__iter__")
        def _deal(deal: Function, sampler: Any) -> Any:
            rows = deal(sampler)
            if sampler.shuffle:
                datasets.shuffle_seeds.set(sampler, hash(sampler.seed + sampler.epoch))
            return rows

        @wrap(data.DataLoader, "__iter__")
        def _begin(begin: Function, loader: Any) -> Any:
            began = time.perf_counter_ns()
            iterator = begin(loader)
            if self._follower and isinstance(iterator, internals.loader_iterator_class()):
                recorder.local.state.loading_ns += time.perf_counter_ns() - began
                setattr(iterator, _PASS, (loader, users_line()))
            return iterator

        self._watch_batches(internals.loader_iterator_class())

    def _watch_batches(self, iterator_class: Any) -> None:
        recorder, fetch, clock = self._recorder, iterator_class.__next__, time.perf_counter_ns

        @functools.wraps(fetch)
        def timed_fetch(iterator: Any) -> Any:
            began = clock()
            batch = fetch(iterator)
            recorder.local.state.loading_ns += clock() - began
            self._carefully(self._fetched, iterator, batch)
            return batch

        iterator_class.__next__ = timed_fetch

    def _fetched(self, follower: TrainingFollower, iterator: Any, batch: Any) -> None:
        passes, followed = follower.passes, getattr(iterator, _PASS, None)
        if type(followed) is tuple:
            loader, read_at = followed
            made_at = self._loaders_made_at.get(loader)
            followed = passes.begin(loader, made_at, read_at, self._recorder.moment, follower.models)
            setattr(iterator, _PASS, followed)
        passes.fetched(followed, batch)

    def watch_logger(self, owner: Any, name: str) -> None:
        """A method that takes a dictionary of values, and writes rank 0's."""

        @wrap_if_present(owner, name)
        def _(log: Function, logger: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch_internals.is_compiling():
                self._carefully(TrainingFollower.scored, next(iter([*args, *kwargs.values()]), None))
            return log(logger, *args, **kwargs)
