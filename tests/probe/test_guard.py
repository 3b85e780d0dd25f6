"""A fault of the probe's ends only the trace, but the script's own exceptions pass through."""

import signal

import pytest

from kit.probe import structure
from kit.probe.recorder import Recorder
from kit.probe.settings import Settings


def test_a_fault_in_the_probe_is_swallowed(tmp_path):
    recorder = Recorder(Settings(str(tmp_path), "test", ""))

    assert recorder.guarded(lambda: 1 / 0)() is None
    assert recorder.broken


def test_what_a_signal_handler_raises_inside_the_probe_is_not(tmp_path):
    def handler(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            Recorder(Settings(str(tmp_path), "test", "")).guarded(signal.raise_signal)(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_the_loops_and_branches_around_a_line(tmp_path):
    lines = ["if x:", " def f():", "  for a in b:", "   for c in d:", "    continue", "   one()", "   if e:"]
    lines += ["    two()", "    break", "   three()", "  return", "  four()"]
    (tmp_path / "script.py").write_text("\n".join(lines))

    found = [structure.around(str(tmp_path / "script.py"), line) for line in (6, 8, 10, 12)]

    assert found == [((3,), ()), ((3,), (7,)), ((3,), (9,)), ((), (11,))]
