"""Sees what the main thread waits for in native code, by sampling it. Wrapping tensors' methods would slow each."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable
from types import FrameType

import torch

from ...format.records import MAIN_THREAD, DeviceWait
from .. import stacks, threads
from ..in_flight import WAITING, WITHDRAWN, Call
from ..recorder import OpenTrace
from . import instructions, torch_internals
from .dispatcher import Current

_IDLE_CPU_S = 0.001
_READS_FROM_DEVICE = (".item", ".tolist", ".cpu", ".numpy", "float", "int", "bool", "complex")
_WAITS_ON_HOST = (".sleep", ".acquire", ".join", ".read", ".write", ".recv", ".poll")


class _BytecodeWitness:
    """Tells whether the main thread has run any bytecode. Its processor time cannot: a wait for the device spins.

    The interpreter runs a pending call when that thread next does, and this one is the C function that clears a buffer.
    """

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(256)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._buffer))  # The call may come while Python shuts down.
        self._clear = ctypes.CDLL(None).sigemptyset

    def has_rested(self) -> bool:
        """Whether the main thread has run no bytecode since the last call."""
        if self._buffer[0] != b"\0":
            return True
        if ctypes.pythonapi.Py_AddPendingCall(self._clear, self._buffer) == 0:
            self._buffer[0] = b"\1"
        return False


class MainThreadWaits:
    def __init__(self, current: Current) -> None:
        self._current = current
        self._witness: _BytecodeWitness | None = None
        self._place, self._cpu_s = 0, 0.0
        self._parked: Call | None = None
        self._inferred: list[Call] = []
        self.infer: Callable[[FrameType], list[Call]] | None = None

    def sample(self, trace: OpenTrace, frame: FrameType | None) -> DeviceWait:
        calls = trace.in_flight.calls()
        frame = stacks.outside_probe(frame) if calls or self.infer else None
        if frame and self._is_idle(frame):
            self._parked = self._parked or self._park(trace, frame, calls)
        else:
            self._unpark(trace)
        if not frame:
            self._place = 0
            return DeviceWait.NONE
        on_device = [call for call in calls if call.device is not None]
        if not on_device:
            return DeviceWait.NONE
        self._witness = self._witness or _BytecodeWitness()
        waits_itself = any(threads.main_ident() in call.waiting_threads for call in calls)
        if not self._witness.has_rested() or waits_itself:
            return DeviceWait.NONE
        return self._device_wait(frame, on_device)

    def _is_idle(self, frame: FrameType) -> bool:
        """Whether the main thread has stayed at one instruction since the last sample, using no processor time."""
        used = 0.0
        if hasattr(time, "pthread_getcpuclockid"):
            used = time.clock_gettime(time.pthread_getcpuclockid(threads.main_ident()))
        place, before = self._place, self._cpu_s
        self._place, self._cpu_s = stacks.place_id(frame), used
        return place == self._place and used - before < _IDLE_CPU_S

    def _park(self, trace: OpenTrace, frame: FrameType, calls: list[Call]) -> Call | None:
        """Find the collective on the host that the idle main thread waits for in C++."""
        own = [call for call in calls if call.issuer.context == MAIN_THREAD and call.device is None]
        if not torch_internals.is_torchs(frame.f_code) or any(call.state == WAITING for call in own):
            return None
        step = frame.f_code, frame.f_lasti
        awaited = [call for call in own if call.awaited_natively and step in call.site.steps]
        if not awaited and self.infer and torch_internals.issues_from_native_code(frame.f_code):
            self._inferred = self.infer(frame)
            awaited = self._inferred[-1:]
        if not awaited:
            return None
        trace.in_flight.wait(awaited[0], *trace.sites.main_thread)
        return awaited[0]

    def _unpark(self, trace: OpenTrace) -> None:
        calls = trace.in_flight.open
        while self._inferred:
            if calls.get((call := self._inferred.pop()).index) is call:
                trace.in_flight.finish(call, WITHDRAWN)
        if self._parked and calls.get(self._parked.index) is self._parked:
            trace.in_flight.stop_waiting(self._parked)
        self._parked = None

    def _device_wait(self, frame: FrameType, on_device: list[Call]) -> DeviceWait:
        module, function = stacks.module_of(frame), frame.f_code.co_name
        callee = instructions.callee(frame.f_code, frame.f_lasti)
        if module.partition(".")[0] in sys.stdlib_module_names or callee in _WAITS_ON_HOST:
            return DeviceWait.NONE
        if callee in _READS_FROM_DEVICE or module == "torch._tensor_str":
            return DeviceWait.STREAM
        if not torch_internals.is_torchs(frame.f_code):
            name = callee.lstrip(".")
            may_be_torchs = hasattr(torch.Tensor, name) or name in vars(torch) or name in vars(torch.nn.functional)
            return DeviceWait.POSSIBLE if may_be_torchs or callee == instructions.OPERATOR else DeviceWait.NONE
        if function == "synchronize" and module in ("torch.cuda", "torch.accelerator"):
            return DeviceWait.DEVICE
        if function == "destroy_process_group" and all(call.communicator.is_closing for call in on_device):
            return DeviceWait.DEVICE
        if function == "synchronize" and module == "torch.cuda.streams" and (collectives := self._current()):
            # An event may have been recorded before the collectives, and another stream need not wait for them.
            stream = frame.f_locals.get("self")
            if isinstance(stream, torch.cuda.Stream) and collectives.following.knows_stream(stream):
                return DeviceWait.STREAM
        return DeviceWait.POSSIBLE
