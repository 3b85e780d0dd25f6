"""What one rank knows about one key."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from . import metric_objects
from .progress import Place
from .values import CPU, EMPTY_TOTAL, OnDevice, Share

EVERYONE: tuple[int, ...] = ()
"""The group of all ranks, kept short because groups travel with names."""


class Key(NamedTuple):
    """What matches a value on one rank with a value on another."""

    loop: str
    hook: str
    name: str
    dataloader: int | None
    bare: bool = False
    """Whether it goes without its dataloader's suffix. Lightning keeps that apart from the same name with one."""

    def __str__(self) -> str:
        return f"{self.name!r} in {self.hook}" + ("" if self.dataloader is None else f" (dataloader {self.dataloader})")


class Rule(NamedTuple):
    """How a key is reduced. The ranks of its group must agree on this."""

    reduce: str
    """mean, sum, min, max, or metric for a `Metric` object."""
    on_step: bool
    on_epoch: bool
    group: tuple[int, ...] | None
    """None for a key that stays on its rank."""

    def __str__(self) -> str:
        what = "a Metric" if self.reduce == "metric" else f"reduce_fx={self.reduce!r}"
        where = "not synced" if self.group is None else f"synced over {list(self.group) or 'all ranks'}"
        return f"{what}, on_step={self.on_step}, on_epoch={self.on_epoch}, {where}"

    def includes(self, rank: int) -> bool:
        return self.group is not None and (self.group == EVERYONE or rank in self.group)


class Display(NamedTuple):
    """Where a key is shown. Ranks may differ in this."""

    prog_bar: bool
    logger: bool
    suffixed: bool


class Declaration(NamedTuple):
    key: Key
    rule: Rule
    display: Display
    attribute: str | None
    """Where the LightningModule keeps a logged `Metric`."""

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Declaration:
        key, (*how, group), display, attribute = plain
        rule = Rule._make([*how, None if group is None else tuple(group)])
        return cls(Key(*key), rule, Display(*display), attribute)


class Entry:
    """A key, its values since the last meeting, and the values that are shown for it."""

    def __init__(self, declaration: Declaration, device: torch.device = CPU) -> None:
        self.declare(declaration)
        self.device = device
        self.id: int | None = None
        """The number that all ranks use for a shared key, once they have met."""
        self.observed: tuple[int | None, bool, Any, str] = (None, False, None, "mean")
        """What a tracer is told of each call: dataloader suffix, sync_dist, sync_dist_group and reduce_fx."""
        self.asked_to_sync = False
        self.keeps_graph = False
        self.takes_integers = False
        """Whether Lightning has had its chance to warn of an integer tensor."""
        self.metric: Metric | None = None
        self.clear()

    def declare(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.key, self.rule, self.display, _ = declaration
        self.reduce, self.on_step, self.on_epoch, group = self.rule
        self.shared = group is not None
        self.weighted = self.on_epoch and self.reduce == "mean"
        name, forked = self.key.name, self.on_step and self.on_epoch
        suffixed = self.display.suffixed and self.key.dataloader is not None
        suffix = f"/dataloader_idx_{self.key.dataloader}" if suffixed else ""
        self.name = name + suffix
        self.step_name = f"{name}_step{suffix}" if forked else self.name
        self.epoch_name = f"{name}_epoch{suffix}" if forked else self.name

    def clear(self) -> None:
        """Start a new epoch."""
        self.logged_here = False
        self.total = EMPTY_TOTAL.get(self.reduce, 0.0)
        self.weight: float = 0
        self.wide = False
        self.epoch_wide = False
        self.step_shown: Any = None
        self.epoch_shown: Any = None
        self.agreed = False
        """Whether a meeting has reduced its epoch value yet."""
        self.fingerprint: metric_objects.Fingerprint | None = None
        """Of the metric, when `epoch_shown` was computed."""
        self.saved: tuple[metric_objects.State, metric_objects.Fingerprint] | None = None
        """The metric's state at a moment when it could not be computed yet."""
        self.closed = False
        """Whether its dataloader has ended."""
        self.forget_history()

    def forget_history(self) -> None:
        self.pending = False
        """Logged here since the last meeting."""
        self.unread = False
        """Logged here since the last meeting or read."""
        self.place: Place | None = None
        self.steps: dict[int, list[float | OnDevice]] = {}
        """The step values of each batch, in call order."""
        self.totals: list[Share] = []
        """For a key of an epoch hook, the running share after each call."""
        self.reads: list[int] = []
        """How many `totals` there were at each read."""
        self.read_at: metric_objects.Fingerprint | None = None
        """Of the metric, at the last read."""

    def share(self) -> Share:
        return Share(self.total, self.weight, self.epoch_wide)

    def state_to_compute(self) -> metric_objects.State | None:
        """The saved state, if the metric has since been reset or has moved on to another dataloader."""
        saved = self.saved
        if saved is None or self.metric is None or saved[1].matches(self.metric):
            return None
        moved_on = self.closed and self.key.dataloader is not None
        return saved[0] if moved_on or not metric_objects.was_updated(self.metric) else None

    def save_state(self) -> None:
        assert self.metric is not None
        self.saved = (metric_objects.copy_state(self.metric), metric_objects.Fingerprint(self.metric))

    def has_data(self) -> bool:
        state = self.state_to_compute()
        if state is not None:
            return any(part.updates for part in state)
        return self.metric is not None and metric_objects.was_updated(self.metric)

    def is_stale(self) -> bool:
        """Whether the metric has updates that its shown result lacks. A bare reset leaves the result standing."""
        if self.metric is None or self.fingerprint is None or (self.closed and self.key.dataloader is not None):
            return False
        return self.has_data() and not self.fingerprint.matches(self.metric)

    def is_due(self) -> bool:
        """Whether this rank has something that a shared key's shown epoch value lacks."""
        if not self.shared or not self.on_epoch:
            return False
        if self.reduce == "metric":
            return self.is_stale() or (self.logged_here and self.fingerprint is None)
        return self.logged_here and (self.pending or not self.agreed)
