"""Gets stacks through faulthandler, which needs neither ptrace nor the interpreter's lock."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import signal
import time
from pathlib import Path

import psutil

from ..format import files, ownership
from ..format.ends import append_end
from ..format.entries import FatalEntry, StacksEntry
from ..format.frames import Frame, Stack
from ..model.trace import Trace
from .processes import descendants

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_MOST_WORKERS = 16
# faulthandler stops at 100 threads of 100 frames.
_LONGEST_DUMP = 16 << 20


def _dump_file(trace: Trace) -> Path:
    return Path(str(trace.path) + files.FAULTHANDLER_SUFFIX)


def _read_dump(trace: Trace) -> str:
    with open(_dump_file(trace), encoding="ascii", errors="replace") as file:
        return file.read(_LONGEST_DUMP)


def _parse(text: str, trace: Trace) -> Stack:
    rows = []
    for escaped, line, function in reversed(_FRAME.findall(text)):
        # faulthandler writes ASCII, and escapes the rest.
        file = re.sub(
            r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda code: chr(int(code[code.lastindex or 0], 16)), escaped
        )
        if not file.startswith(ownership.PACKAGE_ROOT + "probe"):
            users = ownership.is_users(file, trace.process.own_roots)
            rows.append(Frame(file, int(line), function, linecache.getline(file, int(line)).strip(), users))
    return tuple(rows)


def record_live_stacks(folder: Path, trace: Trace, rank: psutil.Process) -> None:
    """Ask a rank's forked workers where they are, and the rank itself if its probe's thread cannot run."""

    def ask(process: psutil.Process) -> Stack:
        with contextlib.suppress(OSError, psutil.Error):
            os.truncate(_dump_file(trace), 0)
            process.send_signal(signal.SIGURG)
            text = ""
            for _ in range(10):
                time.sleep(0.02)
                text, before = _read_dump(trace), text
                if text and text == before:
                    break
            return _parse(text, trace)
        return ()

    def is_fork(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return process.ppid() == rank.pid and process.environ() == rank.environ()
        return False

    silent = time.time_ns() + trace.clock_shift - trace.heartbeat.time > 1e9
    workers = [ask(worker) for worker in list(filter(is_fork, descendants([rank])))[:_MOST_WORKERS]]
    main = ask(rank) if silent else ()
    if main or any(workers):
        process = trace.process
        stacks = StacksEntry(process.host, process.pid, time.time_ns(), trace.recorded, main, tuple(workers))
        append_end(str(folder), process.launch, stacks)


def record_fatal_stack(folder: Path, trace: Trace) -> None:
    """Copy what faulthandler wrote on a fatal signal into the trace, with source lines, and into the rank's log."""
    with contextlib.suppress(OSError):
        _, found, text = _read_dump(trace).partition("Fatal Python error: ")
        if found and trace.exit.status != 0:
            blocks = text.split("\n\n")
            # A signal from one of the backend's own threads has no current thread. The main thread comes last.
            stacks = [block for block in blocks if block.startswith("Current thread") and _FRAME.search(block)]
            stacks += [block for block in reversed(blocks) if _FRAME.search(block)]
            stack = _parse(stacks[0], trace) if stacks else ()
            process = trace.process
            fatal = FatalEntry(process.host, process.pid, process.started, blocks[0].strip(), stack)
            append_end(str(folder), process.launch, fatal)
            with open(folder / f"rank{trace.rank}.log", "a", encoding="utf-8") as log:
                log.write(found + text)
