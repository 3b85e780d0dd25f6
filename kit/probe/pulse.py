"""The probe's own thread. It notices what no wrapper can: waits inside C++, and where a quiet rank is."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from . import layout, stacks
from .recorder import Call, Recorder
from .writer import TraceWriter, replace_json

_PERIOD_S = 0.05
_TICKS_A_SECOND = round(1 / _PERIOD_S)
_IDLE_CPU_S = 0.001
_POOLS = ("concurrent/futures/thread.py", "multiprocessing/pool.py")
_DISK_RESERVE = 16 << 20


class Pulse:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._thread: threading.Thread | None = None
        self.infer_wait: Callable[[FrameType], list[Call]] | None = None
        self.chores: list[Callable[[], None]] = []

    def start(self) -> None:
        if self._thread and self._thread.is_alive():
            return
        self._stopping = threading.Event()
        self._ticks = self._quiet_ticks = 0
        self._count = -1
        self._rest: tuple[int, float] = (0, 0.0)
        self._parked: Call | None = None
        self._inferred: list[Call] = []
        self._where: list[stacks.Row] = []
        self._thread = threading.Thread(target=self._beat, name="ranktrace", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """A thread that is inside torch while the interpreter shuts down aborts the process."""
        if self._thread and self._thread.is_alive():
            self._stopping.set()
            self._thread.join(2)
        recorder = self._recorder
        recorder.release()
        for chore in self.chores:
            chore()
        if recorder.writer:
            recorder.writer.pulse(time.time_ns(), 0, layout.EXITING, recorder.moment)
        if recorder.stem:
            # So does one of Gloo's that frees its last op's tensors then, and the probe gives more of them to Python.
            time.sleep(_PERIOD_S)

    def _beat(self) -> None:
        tick = self._recorder.guarded(self._tick)
        # Each tick takes the interpreter from the script, so a rank that is moving gets half as many.
        while not self._stopping.wait(_PERIOD_S if self._quiet_ticks else 2 * _PERIOD_S) and not self._recorder.broken:
            if writer := self._recorder.writer:
                tick(writer)

    def _tick(self, writer: TraceWriter) -> None:
        recorder = self._recorder
        self._ticks += 1
        for chore in self.chores:
            chore()
        with recorder.lock:
            if writer is not recorder.writer:
                return
            recorder.poll()
            if writer.calls.count != self._count:
                self._quiet_ticks, self._where = 0, []
                self._unpark()
            else:
                self._quiet_ticks += 1
            flags = self._look_at_threads() if self._quiet_ticks else 0
            self._count = writer.calls.count
            hook = recorder.add_once("site", hook=recorder.current_hook()) or 0
            writer.pulse(time.time_ns(), hook, flags, recorder.moment)
        if self._quiet_ticks % _TICKS_A_SECOND == 3 and (self._quiet_ticks > 3 or flags & layout.BLOCKED):
            self._save_whereabouts(writer)
        # A file system that copies on write needs free blocks even to overwrite, and kills the writer if it has none.
        if (
            self._ticks % _TICKS_A_SECOND == 0
            and shutil.disk_usage(os.path.dirname(recorder.stem)).free < _DISK_RESERVE
        ):
            raise OSError("the disk is nearly full")

    def _look_at_threads(self) -> int:
        calls = self._recorder.in_flight.values()
        frames = sys._current_frames()
        main = frames.get(threading.main_thread().ident or 0)
        while main and stacks.is_probes(main.f_code):
            main = main.f_back
        if main and self._at_rest(main):
            self._parked = self._parked or self._park(main)
        else:
            self._unpark()
        waiting = {call.thread for call in calls if call.state == layout.WAITING}
        if not waiting:
            return 0
        others = [each for each in threading.enumerate() if self._recorder.thread_number(each) not in waiting]
        busy = any(_may_run_users_code(each, frames.get(each.ident or 0)) for each in others)
        return layout.BLOCKED | (layout.OTHER_THREADS if busy else 0)

    def _at_rest(self, frame: FrameType) -> bool:
        """Whether the main thread has stayed at one instruction since the last tick, using no processor time."""
        used = 0.0
        if hasattr(time, "pthread_getcpuclockid"):
            used = time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
        (last_place, last_used), self._rest = self._rest, (stacks.place_id(frame), used)
        return last_place == self._rest[0] and used - last_used < _IDLE_CPU_S

    def _park(self, frame: FrameType) -> Call | None:
        """Find the collective that the resting main thread waits for in C++."""
        if "torch" not in sys.modules:
            return None
        from . import torch_internals

        recorder = self._recorder
        own = [call for call in recorder.in_flight.values() if call.thread == 0]
        if any(call.state == layout.WAITING for call in own):
            return None
        awaited = []
        if torch_internals.waits_in_native_code(frame):
            awaited = [call for call in own if stacks.place_id(frame) in call.stack]
            if not awaited and self.infer_wait:
                self._inferred = self.infer_wait(frame)
                awaited = self._inferred[-1:]
        elif torch_internals.waits_for_functional_collective(frame) and len({call.channel for call in own}) == 1:
            awaited = own
        if not awaited:
            return None
        recorder.set_state(awaited[0], layout.WAITING)
        return awaited[0]

    def _unpark(self) -> None:
        while self._inferred:
            self._recorder.finish(self._inferred.pop(), layout.WITHDRAWN)
        if self._parked and self._parked.state == layout.WAITING:
            self._recorder.set_state(self._parked, layout.OUTSTANDING)
        self._parked = None

    def _save_whereabouts(self, writer: TraceWriter) -> None:
        stack = stacks.rows(stacks.outward(sys._current_frames().get(threading.main_thread().ident or 0)))
        if stack != self._where:
            self._where = stack
            replace_json(self._recorder.stem + layout.WHERE_SUFFIX, {"count": self._count, "stack": stack})
        writer.calls.memory.flush()  # Other nodes see a mapped file on a shared disk only once it is flushed.


def _may_run_users_code(thread: threading.Thread, frame: FrameType | None) -> bool:
    """A thread that is in a library now may have the script's code to run next, as a timer or a pool's worker has."""
    if frame is None or isinstance(thread, threading.Timer) or stacks.users_frame(frame):
        return frame is not None
    for each in stacks.outward(frame):
        if each.f_code.co_filename.endswith(_POOLS) and each.f_code.co_name in ("worker", "_worker"):
            return each is not frame  # An idle worker waits for its queue in C, with no frame below its loop.
    return not thread.daemon
