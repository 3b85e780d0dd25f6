"""Tells where a collective comes from: its thread, its stack, and the labels that are set."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..format.entries import SiteEntry
from ..format.records import MAIN_THREAD
from . import stacks, threads
from .interning import UNKNOWN_SITE, InternedTable
from .threads import Issuer, Reducing, ThreadState


@dataclass
class FrameworkLabels:
    """What a framework's adapter can be asked. The hook is that of `thread`, which runs the framework's loop."""

    thread: int = 0
    current_hook: Callable[[], str] = str
    find_callback: Callable[[list[FrameType]], str] = lambda frames: ""
    name_metric: Callable[[Any], str] = lambda metric: ""


class KnownSite(NamedTuple):
    """`steps` are the stack's instructions, innermost first. They keep alive the code whose ids tell the site."""

    id: int
    steps: tuple[tuple[CodeType, int], ...]


class Sites:
    def __init__(self, table: InternedTable, labels: FrameworkLabels) -> None:
        self._table, self._labels = table, labels
        self._known: dict[tuple, KnownSite] = {}
        self.main_thread = Issuer(MAIN_THREAD, (threads.main_ident(),))

    def issuer(self, thread: ThreadState) -> tuple[Issuer, FrameType | None]:
        """The context that a thread acts in, and the frame of another thread that it works for."""
        if thread.ident == self.main_thread.idents[0]:
            return self.main_thread, None
        if thread.thread:
            return Issuer(self._context(thread.thread), (thread.ident,)), None
        if is_in_autograd() and (found := threads.thread_in_backward()):
            owner, frame = found
            return Issuer(self._context(owner), (thread.ident, owner.ident or 0)), frame
        return Issuer(self._table.thread_id(thread.ident, "a native thread", True), (thread.ident,)), None

    def _context(self, thread: threading.Thread) -> int:
        if thread is threading.main_thread():
            return MAIN_THREAD
        return self._table.thread_id(thread.ident or 0, thread.name, thread.daemon)

    def locate(
        self, thread: ThreadState, frame: FrameType | None, issuer: Issuer | None = None
    ) -> tuple[KnownSite, Issuer]:
        issuer, owners_frame = (issuer, None) if issuer else self.issuer(thread)
        labels, reducing, metric = self._labels, thread.reducing, thread.computing
        if reducing and frame and reducing.level == "step":
            # A framework takes one way from the anchored log call to each of its ops, so the ends tell the whole stack.
            places: tuple[int, ...] = (id(frame.f_code), frame.f_lasti, thread.above_anchor)
        else:
            places = thread.places(frame)
        if owners_frame:
            places += thread.places(owners_frame)
        hook = labels.current_hook() if labels.thread in issuer.idents else ""
        owner = thread.shards_of if metric is None else (type(metric).__name__, labels.name_metric(metric))
        identity = (places, hook, reducing, owner, thread.meeting, sys.exc_info()[0])
        site = self._known.get(identity)
        if site is None:
            frames = stacks.outward(frame) + stacks.outward(owners_frame)
            steps = tuple((each.f_code, each.f_lasti) for each in frames)
            if self._table.is_full(SiteEntry):
                self._table.note_limit(
                    "too many distinct stacks or keys: later new ones were recorded without their stack"
                )
                return KnownSite(UNKNOWN_SITE, steps), issuer
            site = self._known[identity] = KnownSite(self._add(frames, hook, thread, owner), steps)
        return site, issuer

    def _add(self, frames: list[FrameType], hook: str, thread: ThreadState, owner: tuple[str, str] | None) -> int:
        key, level, logged_at = thread.reducing or Reducing("", "", None)
        metric, attribute = owner or ("", "")
        error = sys.exc_info()[1]
        entry = SiteEntry(
            stack=tuple(map(self._table.frame_id, stacks.stack_of(frames))),
            hook=hook,
            key=key,
            level=level,
            logged_at=logged_at,
            metric=metric,
            attribute=attribute,
            callback=self._labels.find_callback(frames),
            meeting=thread.meeting,
            handling=stacks.describe(error) if isinstance(error, Exception) else None,
        )
        return self._table.add(entry)


def is_in_autograd() -> bool:
    """Whether this thread is running a part of a backward pass. Torch 1 cannot say, and is taken to be."""
    current_task = getattr(getattr(sys.modules.get("torch"), "_C", None), "_current_graph_task_id", None)
    return current_task is None or current_task() != -1
