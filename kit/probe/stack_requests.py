"""Has faulthandler dump stacks, which it can without the GIL: on a fatal signal, and when the launcher asks."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
from types import ModuleType
from typing import Any

from ..format import files
from ..format.spool import trace_folder
from . import inert
from .patching import Function, wrap
from .recorder import OpenTrace, Recorder


class StackRequests:
    """A rank has one file for them, whatever the number of its worlds. Its workers write to it too."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._file: int | None = None
        self._armed_in = 0

    def arm(self, trace: OpenTrace) -> None:
        if self._armed_in == os.getpid():
            return
        self._armed_in, inherited = os.getpid(), self._file
        self._answer_to(os.open(self._path(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        if self._file is not None and (inherited is not None or not faulthandler.is_enabled()):
            faulthandler.enable(self._file)

    def _path(self, pid: int) -> str:
        settings = self._recorder.settings
        name = files.trace_name(settings.launch, socket.gethostname(), pid)
        return files.dump_file(os.path.join(trace_folder(settings.folder, settings.launch), name))

    def _answer_to(self, file: int) -> None:
        self._file = file
        # A process that has no handler for SIGURG ignores it, so the launcher can send it to any worker.
        faulthandler.register(signal.SIGURG, file, all_threads=False, chain=True)

    def watch_workers(self, module: ModuleType) -> None:
        """`module` is multiprocessing.process. A worker from a fork server, or a spawned one, inherits no handler."""

        @wrap(module.BaseProcess, "_bootstrap")
        def _(bootstrap: Function, process: Any, *args: Any, **kwargs: Any) -> Any:
            if self._file is None:
                with contextlib.suppress(OSError, KeyError):  # Its parent is no rank.
                    parent = inert.attributes(process)["_parent_pid"]
                    self._answer_to(os.open(self._path(parent), os.O_WRONLY | os.O_APPEND))
            return bootstrap(process, *args, **kwargs)
