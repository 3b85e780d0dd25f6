"""Passes what torch's wrappers see to one trace's replicas and passes, and fingerprints the first forward passes."""

from __future__ import annotations

import functools
import io
import re
import sys
from collections import Counter
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ...format.frames import Frame
from ...format.training import ForwardEntry, LineRole, ReplicaEntry, ScoreEntry
from .. import inert, inert_torch, stacks
from ..adapters import ADAPTERS
from ..capture import device, torch_internals
from ..recorder import OpenTrace, Recorder
from ..sites import is_in_autograd
from . import internals, lines
from .digests import BatchDigest, generator_states
from .passes import FIRST_BATCHES, FollowedPass, Passes
from .readback import Readback, sample_of
from .replica import FollowedReplica
from .samplers import Samplers

_MOST_REPLICAS, _MOST_FORWARDS, _MOST_SCORES, _SCORES_A_NAME = 200, 2000, 600, 3
_DDP_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
_HOOKS_THAT_DIFFER = (_DDP_HOOKS + "post_localSGD_hook", _DDP_HOOKS + "debugging_hooks")
_WRAPPING_PACKAGES = [package for adapter in ADAPTERS for package in adapter.packages]
_EVALUATION_NAME = re.compile(r"(^|[^a-z])(val|valid|validation|test|eval)([^a-z]|$)", re.IGNORECASE)


def _queued_ns() -> int:
    """For how long this thread has been ready to run, and had no CPU. Only Linux says."""
    try:
        with io.FileIO("/proc/thread-self/schedstat") as file:  # A script may have replaced `open`.
            return int(file.read().split()[1])
    except (OSError, ValueError, IndexError):
        return 0


class TrainingFollower:
    def __init__(
        self, recorder: Recorder, trace: OpenTrace, samplers: Samplers, made_at: inert.Notes[Frame | None]
    ) -> None:
        self._recorder, self.trace = recorder, trace
        self.readback = Readback()
        self.passes = Passes(trace.table, self.readback, samplers, made_at)
        self.models = 0
        self._wrapped: Counter[str] = Counter()
        self._replicas: dict[int, FollowedReplica] = {}  # by the id of their reducer
        self._of_optimizer: inert.Notes[list[FollowedReplica]] = inert.Notes()
        self._seen_batches: dict[int, BatchDigest] = {}
        self._forward: tuple[FollowedReplica, ForwardEntry, BatchDigest, BatchDigest | None] | None = None
        self._forwards = 0
        self._scores: Counter[str] = Counter()

    def wrapped(self, wrapper: Any) -> None:
        group, reducer = inert.attribute(wrapper, "process_group"), inert.attribute(wrapper, "reducer")
        name = torch_internals.group_name(group)
        self.models += 1
        if name is None or reducer is None or len(torch_internals.group_ranks(group)) < 2:
            return
        if self._wrapped.total() >= _MOST_REPLICAS:
            self.trace.table.note_limit("too many DDP modules: the later ones were not compared between ranks")
            return
        modules = [stacks.module_of(frame) for frame in stacks.outward(sys._getframe())]
        by = next((package for package in _WRAPPING_PACKAGES if any(name.startswith(package) for name in modules)), "")
        module = inert_torch.child(wrapper, "module")
        kind = inert.class_name(inert_torch.uncompiled(module))
        entry = ReplicaEntry(name, self._wrapped[name], torch_internals.group_ranks(group), kind, by)
        self._wrapped[name] += 1
        self._drop_replicas(module, id(reducer))
        self._replicas[id(reducer)] = FollowedReplica(self._recorder, self.trace, self.readback, entry, wrapper)
        self._of_optimizer = inert.Notes()

    def _drop_replicas(self, rewrapped: Any, reducer: int) -> None:
        """Those of freed modules, and those whose module or whose reducer's id a new wrapper has taken."""
        for key, replica in list(self._replicas.items()):
            module = replica.module()
            if module is not rewrapped and not replica.is_over and (module is None or key == reducer):
                replica.finish(may_use_device=True)
            if module is None or module is rewrapped:
                del self._replicas[key]

    def hook_registered(self, reducer: Any, hook: Any) -> None:
        module = inert.text(inert.attribute(inert.function_of(hook), "__module__")) or ""
        if replica := self._replicas.get(id(reducer)):
            if module in _HOOKS_THAT_DIFFER:
                replica.exempt("its communication hook does not reduce over all ranks")
            elif not module.startswith(_DDP_HOOKS):
                replica.exempt("it has a communication hook of the script's own", is_certain=False)

    def forward(self, reducer: Any, caller: FrameType) -> None:
        replica = self._replicas.get(id(reducer))
        wrapper = replica.wrapper() if replica and not replica.is_over else None
        if not replica or wrapper is None or replica.module() is None:
            return
        if not replica.is_exempt and internals.is_under_join(wrapper):
            replica.exempt("it trains under Join")
        if replica.gpu is not None:  # When the last step's collectives ended tells whether the device was kept waiting.
            self.trace.in_flight.poll_queues()
        if inert_torch.state_of(replica.module()).get("training") is True:
            self.passes.stepped()
        is_first = replica.forward(
            bool(inert_torch.number(inert_torch.state_of(wrapper).get("require_backward_grad_sync")))
        )
        if is_first and (self.passes.latest or replica.reductions < FIRST_BATCHES):
            self._begin_forward(replica, caller)

    def _begin_forward(self, replica: FollowedReplica, caller: FrameType) -> None:
        data_pass, batch = self.passes.latest or (None, None)
        if batch is None or self._seen_batches.get(replica.id) is batch:
            data_pass, batch = None, None
        if self._forwards >= _MOST_FORWARDS or device.capturing() or not (batch or replica.reductions < FIRST_BATCHES):
            return
        if batch:
            self._seen_batches[replica.id] = batch
        self._forwards += 1
        inputs = BatchDigest(internals.ddp_inputs(caller), self.readback)
        is_whole = bool(batch and inputs.largest >= batch.largest)
        generators = generator_states(replica.gpu)
        entry = ForwardEntry(replica.id, replica.reductions, "", "", generators, "", data_pass, is_whole, _queued_ns())
        self._forward = replica, entry, inputs, batch

    def expect_gradients(self, reducer: Any, caller: FrameType) -> None:
        """DDP will reduce the gradients of the next backward pass."""
        replica = self._replicas.get(id(reducer))
        if replica:
            replica.expect_gradients()
        if self._forward and self._forward[0] is replica:
            (_, entry, inputs, batch), self._forward = self._forward, None
            output = BatchDigest(internals.ddp_output(caller), self.readback)

            def add(_: Any) -> None:
                batch_text = batch.text if batch else ""
                self.trace.table.add(replace(entry, inputs=inputs.text, output=output.text, batch=batch_text))

            self.readback.read([], add)

    def updated(self, optimizer: Any) -> None:
        replicas = self._of_optimizer.get(optimizer)
        if replicas is None:
            # ZeRO's inner optimizer holds a rank's own share. One in the backward pass holds a single parameter.
            is_partial = internals.is_in_outer_optimizer(optimizer) or is_in_autograd()
            replicas = [replica for replica in self._replicas.values() if not is_partial and replica.adopt(optimizer)]
            self._of_optimizer.set(optimizer, replicas)
        self.passes.stepped()
        for replica in replicas:
            is_repeated = replica.has_just_had(optimizer) and internals.runs_hooks_twice(optimizer)
            if not (replica.is_over or is_repeated):
                replica.updated(optimizer)

    def fetched(self, followed: FollowedPass | None, batch: Any) -> None:
        if followed and followed.fetched < FIRST_BATCHES:
            followed.is_for_inference |= self._is_inferring()
        self.passes.fetched(followed, batch)

    def _is_inferring(self) -> bool:
        modules = [module for replica in list(self._replicas.values()) if (module := replica.module()) is not None]
        return not torch.is_grad_enabled() or any(
            inert_torch.state_of(module).get("training") is False for module in modules
        )

    def pass_ended(self, followed: FollowedPass | None) -> None:
        if followed:
            self.passes.exhausted(followed)
        for replica in list(self._replicas.values()):
            if not replica.is_over:
                replica.pass_ended()

    def scheduled(self, scheduler: Any) -> None:
        for replica in self._of_optimizer.get(inert.attribute(scheduler, "optimizer")) or ():
            replica.cite(LineRole.SCHEDULER)

    def scored(self, values: Any) -> None:
        """Nothing but its name tells that a value given to a framework's logger is an evaluation's."""
        for key, value in inert.items(values) or inert.items(inert.attribute(values, "data")):  # or a UserDict's
            name = inert.text(key) or ""
            if not _EVALUATION_NAME.search(name) or device.capturing():
                continue
            if self._scores[name] < _SCORES_A_NAME and self._scores.total() < _MOST_SCORES:
                entry = ScoreEntry(name[:200], self._scores[name], 0.0, lines.users_line())
                self._scores[name] += 1
                tensor = inert_torch.plain(value)
                if (number := inert.number(value)) is not None:
                    self._add_score(entry, [[number]])
                elif tensor is not None and tensor.numel() == 1 and not tensor.is_complex():
                    self.readback.read([sample_of(tensor, 1)], functools.partial(self._add_score, entry))

    def _add_score(self, entry: ScoreEntry, numbers: list[list[float]]) -> None:
        self.trace.table.add(replace(entry, value=float(numbers[0][0])))

    def finish(self, module: Any = None, may_use_device: bool = True) -> None:
        """Training is over: that of one module, or all."""
        self.passes.finish()
        for replica in self._replicas.values():
            if not replica.is_over and (module is None or replica.module() is module):
                replica.finish(may_use_device)
        self.readback.flush()
