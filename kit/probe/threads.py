"""What the probe knows about each thread: its labels, whom it works for, and whether it could issue a collective."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

from . import stacks

# The packages whose threads never run the script's code, by the module in which the thread starts.
_HARMLESS = (
    f"{__name__.partition('.')[0]}.probe.",
    *(f"{package}.backend." for package in ("kit", "_ranktrace")),
    *("tqdm.", "rich.", "tensorboard.", "tensorboardX.", "wandb.", "sentry_sdk.", "mlflow."),
    *("debugpy.", "pydevd.", "_pydevd_bundle.", "_pydev_bundle."),
    *("torch.utils.data.", "torch._inductor.compile_worker.", "torch.distributed.elastic."),
    *("lightning.fabric.strategies.launchers.", "lightning_fabric.strategies.launchers."),
    *("multiprocessing.queues.", "multiprocessing.resource_sharer."),
)
_HARMLESS_NAMES = ("fsspecIO",)
_POOLS = ("concurrent.futures.thread.", "multiprocessing.pool.")


class Issuer(NamedTuple):
    """A host thread's context in a trace. `idents` are the threads that stand still while it waits."""

    context: int
    idents: tuple[int, ...]


class Reducing(NamedTuple):
    """A logged key that is being reduced over the ranks."""

    key: str
    level: str
    logged_at: int | None


class ThreadState:
    """One thread's own. Its labels go on the collectives that it issues while they are set."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self.thread = python_thread(self.ident)
        self.reducing: Reducing | None = None
        self.computing: Any = None
        self.meeting = ""
        self.shards_of: tuple[str, str] | None = None  # no class, and the name of the module that FSDP is moving
        self.loading_ns = 0  # all its time in data loaders
        # A running frame, and a hash of the stack above it.
        self.anchor: FrameType | None = None
        self.above_anchor = 0

    def places(self, frame: FrameType | None) -> tuple[int, ...]:
        """Identifies the stack that ends at `frame`."""
        anchor, places = self.anchor, []
        while frame is not anchor and frame is not None:
            places.append(id(frame.f_code) * 65536 + frame.f_lasti)  # stacks.place_id, inlined
            frame = frame.f_back
        places.append(self.above_anchor if frame else 0)
        return tuple(places)

    def anchor_at(self, frame: FrameType) -> tuple[FrameType | None, int]:
        """Walk the stack above a running frame once, not for each collective below it. Returns the old anchor."""
        previous = self.anchor, self.above_anchor
        self.anchor, self.above_anchor = frame, hash(self.places(frame.f_back))
        return previous


class PerThread(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


def main_ident() -> int:
    return threading.main_thread().ident or 0


def python_thread(ident: int) -> threading.Thread | None:
    """None for a thread that native code started, such as autograd's or Gloo's."""
    threads = (each for each in threading.enumerate() if type(each).__name__ != "_DummyThread")
    return next((each for each in threads if each.ident == ident), None)


def other_threads_frames() -> dict[int, FrameType]:
    frames = sys._current_frames()
    # With its own frame in it, the dict would be part of a cycle, and keep every thread's locals until a collection.
    del frames[threading.get_ident()]
    return frames


def thread_in_backward() -> tuple[threading.Thread, FrameType] | None:
    """The thread for which autograd's device threads are working, if only one can be."""
    found = [
        (thread, frame)
        for ident, frame in other_threads_frames().items()
        if stacks.is_in_backward(frame) and (thread := python_thread(ident))
    ]
    return found[0] if len(found) == 1 else None


def may_issue_collective(name: str, frame: FrameType) -> bool:
    """A thread that is idle in a library may have the script's code to run next, as a timer or an event loop has."""
    if stacks.users_frame(frame):
        return True
    if name in _HARMLESS_NAMES:
        return False
    entry = next((each for each in reversed(stacks.outward(frame)) if stacks.module_of(each) != "threading"), None)
    if entry is None:
        return True
    module = stacks.module_of(entry) + "."
    if module in _POOLS:
        # An idle worker waits for its queue in C, with no frame below its loop.
        return entry is not frame and entry.f_code.co_name in ("worker", "_worker")
    return not module.startswith(_HARMLESS)
