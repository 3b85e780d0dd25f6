"""The recorder by itself: its guard, its groups, and what it reads from the source."""

import signal

import pytest

from kit.format.settings import Settings
from kit.probe import structure
from kit.probe.collectives import Collectives, Request
from kit.probe.recorder import Recorder
from kit.sources.run_folder import FolderReader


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


def test_a_group_that_gets_a_destroyed_groups_name_is_another_group(tmp_path):
    (tmp_path / "trace").mkdir()
    recorder = Recorder(Settings(str(tmp_path), "test", ""))
    recorder.open(0, 2)
    collectives = Collectives(recorder)

    for _ in range(2):
        collectives.begin(None, collectives.register("hash", (0, 1), "gloo", None), Request("new_group", []))

    assert len(FolderReader([tmp_path]).read().attempt.groups) == 2
