"""Follows one DDP module through its steps, and checks its weights at points that every rank counts alike.

A step ends when a forward pass follows a reduction of the gradients: a rank that skips `optimizer.step` then still
counts as the others do. Where gradients are not reduced, it ends with the optimizer's step.
"""

from __future__ import annotations

import operator
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ...format.frames import Frame
from ...format.training import (
    AT_END,
    CHECK_PERIOD,
    FIRST_CHECKS,
    ExemptionEntry,
    LineEntry,
    LineRole,
    ReplicaEntry,
    StepFlag,
)
from ..capture import device
from ..recorder import OpenTrace, Recorder
from . import lines
from .readback import Readback
from .weights import WeightChecks

_NO_SYNC, _BYPASSED, _UNFROZEN = int(StepFlag.NO_SYNC), int(StepFlag.BYPASSED), int(StepFlag.UNFROZEN)
_needs_gradients = operator.attrgetter("requires_grad")


class FollowedReplica:
    def __init__(
        self, recorder: Recorder, trace: OpenTrace, readback: Readback, entry: ReplicaEntry, wrapper: Any
    ) -> None:
        self._recorder, self._trace = recorder, trace
        self.id = trace.table.add(entry)
        self.wrapper, self.module = weakref.ref(wrapper), weakref.ref(wrapper.module, self._let_go)
        self._weights = WeightChecks(trace, readback, self.id, f"{entry.group} {entry.number}", wrapper)
        self._frozen = self._weights.frozen(wrapper.module)
        self._optimizers: list[weakref.ref] = []
        self._cited: set[LineRole] = set()
        self.gpu: int | None = next((each.device.index for each in wrapper.parameters() if each.is_cuda), None)
        self.is_exempt = self.is_over = False
        self.reductions = self._unreduced = self._all_unreduced = 0
        # The step in progress. `_armed_at` counts the gradient collectives before its first synced forward pass.
        self._armed_at: int | None = None
        self._start = self._loaded_before = self._flags = 0
        self._route = _BYPASSED  # what an update would now follow
        self._rates: dict[int, list[float]] = {}  # by the id of each optimizer that has stepped
        self._epoch = -1
        self._files = lines.users_files(wrapper.module)
        self.cite(LineRole.WRAP)
        self.cite(LineRole.MODEL, [lines.definition(wrapper.module, "training_step", "forward")])
        self.cite(LineRole.OPTIMIZER, [lines.definition(wrapper.module, "configure_optimizers")])
        self.cite(LineRole.SEED, lines.search(self._files, lines.SEEDS))
        self.cite(LineRole.RATE, lines.search(self._files, lines.SETS_RATE))

    def _let_go(self, _: Any = None) -> None:
        self.is_over, self._frozen = True, []

    def has_cited(self, role: LineRole) -> bool:
        return role in self._cited

    def cite(self, role: LineRole, found: Sequence[Frame | None] | None = None) -> None:
        """Once for each role: the lines that were found, or else the user's line that is running."""
        if role not in self._cited:
            self._cited.add(role)
            for line in filter(None, [lines.users_line()] if found is None else found):
                self._trace.table.add(LineEntry(self.id, role, line))

    def exempt(self, reason: str, is_certain: bool = True) -> None:
        self._trace.table.add_once(ExemptionEntry(self.id, reason, is_certain))
        self.is_exempt |= is_certain

    def adopt(self, optimizer: Any) -> bool:
        """Whether it updates this replica. One that comes after the wrapper has been used and freed does not."""
        module = self.module()
        if module is None or (self.reductions and self.wrapper() is None):
            return False
        if set(map(id, module.parameters())).isdisjoint(_parameter_ids(optimizer)):
            return False
        self._optimizers = [each for each in self._optimizers if each() not in (None, optimizer)]
        self._optimizers.append(weakref.ref(optimizer))
        return True

    def forward(self, is_synced: bool) -> bool:
        """A forward pass with gradients on begins. Returns whether it is its step's first synced one."""
        collectives = self._trace.gradient_collectives
        if not self._start:
            self._begin_step()
            self._check(0)
        elif self._armed_at is not None and (self._rates or (is_synced and collectives != self._armed_at)):
            self._end_reduced_step()
            self._check(self.reductions)
        self._route, self._epoch = 0 if is_synced else _NO_SYNC, self._recorder.moment.epoch
        if (role := LineRole.FORWARD if is_synced else LineRole.NO_SYNC) not in self._cited:
            self.cite(role)
            self.cite(LineRole.MAKES_INPUTS, lines.making_tensors())
        if is_synced and self._armed_at is None:
            self._armed_at = collectives
            return True
        return False

    def expect_gradients(self) -> None:
        """Lightning's manual optimization has DDP reduce several times for one forward pass."""
        self._route = 0

    def has_just_had(self, optimizer: Any) -> bool:
        return self._route == _BYPASSED and id(optimizer) in self._rates

    def updated(self, optimizer: Any) -> bool:
        """The optimizer has stepped. Returns whether no forward pass went through the wrapper before that."""
        if not self._start:
            self._begin_step()
        if self._armed_at is not None and self._route and id(optimizer) in self._rates:
            self._end_reduced_step()
        # A learning rate on the GPU cannot be read without waiting.
        rates = (group.get("lr") or 0 for group in optimizer.param_groups)
        self._rates[id(optimizer)] = [0.0 if getattr(rate, "is_cuda", False) else float(rate) for rate in rates]
        is_first = len(self._rates) == 1
        route, self._route = self._route if is_first else 0, _BYPASSED
        self._flags |= route
        if self._frozen and any(map(_needs_gradients, self._frozen)):
            self._flags |= _UNFROZEN
            self._frozen = [each for each in self._frozen if not each.requires_grad]
            self.cite(LineRole.UNFREEZE, lines.search(self._files, lines.UNFREEZES))
        if LineRole.UPDATE not in self._cited:
            self.cite(LineRole.UPDATE)
        if self._armed_at is None and optimizer is next(filter(None, (each() for each in self._optimizers)), None):
            self._unreduced += 1
            self._all_unreduced += 1
            self._epoch = self._recorder.moment.epoch
            self._end_step()
            self._check(self._all_unreduced)
        return route == _BYPASSED

    def check_at_end(self, may_use_device: bool = True) -> None:
        if self._armed_at is not None and (self._rates or self._trace.gradient_collectives != self._armed_at):
            self._end_reduced_step()
        if self._start and not self.is_over and (may_use_device or self.gpu is None):
            self._check(0, AT_END)

    def finish(self, may_use_device: bool) -> None:
        self.check_at_end(may_use_device)
        self._let_go()

    def _begin_step(self) -> None:
        self._start, self._loaded_before = time.time_ns(), self._recorder.local.state.loading_ns
        self._armed_at, self._flags, self._rates = None, 0, {}

    def _end_reduced_step(self) -> None:
        self.reductions += 1
        self._unreduced = 0
        self._end_step()

    def _end_step(self) -> None:
        rates = [rate for each in self._rates.values() for rate in each]
        start, loaded_before, flags, updates = self._start, self._loaded_before, self._flags, len(self._rates)
        self._begin_step()
        with self._trace.lock:
            self._trace.writer.steps.append(
                self.id,
                self.reductions,
                self._unreduced,
                self.reductions + self._all_unreduced,
                flags,
                min(updates, 0xFFFF),
                self._epoch,
                rates[0] if rates else 0.0,
                sum(rates),
                start,
                self._start,
                self._loaded_before - loaded_before,
            )

    def _check(self, count: int, unreduced: int | None = None) -> None:
        is_due = count <= FIRST_CHECKS or count % CHECK_PERIOD == 0
        if is_due and not self.is_exempt and not device.capturing() and (module := self.module()) is not None:
            optimized = {number for each in self._optimizers for number in _parameter_ids(each())}
            point = self.reductions, unreduced or self._unreduced, self.reductions + self._all_unreduced
            self._weights.check(module, optimized, point)


def _parameter_ids(optimizer: Any) -> Iterator[int]:
    groups = () if optimizer is None else optimizer.param_groups
    return (id(parameter) for group in groups for parameter in group["params"])
