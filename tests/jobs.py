"""Starts real jobs for tests, each with a deadline, and checks that no process outlives them."""

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

import kit
from kit.launch import guardian
from tests.fork_server import ForkServer

PROGRAMS = Path(__file__).parent / "programs"
PLAIN, TRAINERS = PROGRAMS / "plain.py", PROGRAMS / "trainers.py"
DEADLINE_S = 180
RANKTRACE = [sys.executable, "-c", "from kit.cli import main; main()"]


def survivors(folder):
    """The live processes that work in `folder`, or are traced into it. A forked job shows its server's environment."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            traced = str(folder) in process.environ().get("RANKTRACE_PROBE", "")
            works_there = Path(process.cwd()).is_relative_to(folder) and "ranktrace" not in str(process.cmdline())
            if (traced or works_there) and process != psutil.Process() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@functools.cache
def fork_server():
    server = ForkServer()
    atexit.register(server.stop)
    return server


def run(folder, script=None, *args, forked=True, **options):
    """Without `forked`, the job starts as a user's does."""
    options.setdefault("timeout", DEADLINE_S)
    if script and (python := os.environ.get("RANKS_PYTHON")):  # To try other versions of torch and Lightning.
        options.setdefault("python", python)
    forked &= not options.keys() & {"python", "ranks", "command"}
    start = fork_server().start_guardian if forked else guardian.start_guardian
    with mock.patch.object(guardian, "start_guardian", start):
        finished = kit.run(script, args, out=folder / "run", cwd=folder, quiet=True, **options)
    assert survivors(folder) == []
    return finished


@contextlib.contextmanager
def started(folder, *words, env=None):
    """A `ranktrace` process. Its guardian ends the job when it is killed here."""
    process = subprocess.Popen(
        [*RANKTRACE, *map(str, words)],
        cwd=folder,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, text):
    """Blocks no longer than the job's own --timeout."""
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, f"the job ended before printing {text!r}:\n{seen}"
        seen += line
    return seen


def wait_until(condition, what, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)
    return result


def cited_sources(finding):
    return [Path(place.file).read_text().splitlines()[place.line - 1] for place in finding.places]
