"""The recorder by itself: its guard, its groups, and what it reads from the source."""

import signal

import pytest

from kit.format.settings import Settings
from kit.probe import structure
from kit.probe.capture.collectives import Request
from kit.probe.capture.torch_internals import Creation
from kit.probe.recorder import Recorder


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

    found = [structure.around(str(tmp_path / "script.py"), line)[:2] for line in (6, 8, 10, 12)]

    assert found == [((3,), ()), ((3,), (7,)), ((3,), (9,)), ((), (11,))]


def test_a_group_that_gets_a_destroyed_groups_name_is_another_group(rank):
    for _ in range(2):
        group = rank.collectives.communicators.register(Creation("hash", (0, 1), 0, {"cpu": "gloo"}))
        rank.collectives.begin(None, group, Request("barrier"), [])

    assert len({each.communicator for each in rank.read().signatures}) == 2


def test_the_conditions_that_guard_a_line_and_end_its_loop(tmp_path):
    lines = ["def f():", " if rank:", "  return", " while going:", "  if a:", "   one()", "  else:", "   two()"]
    lines += ["  for b in c:", "   break", "  if d:", "   if e:", "    break"]
    (tmp_path / "guarded.py").write_text("\n".join(lines))

    _, _, guards, stops = structure.around(str(tmp_path / "guarded.py"), 6)

    assert [(each.line, each.condition, each.has_else) for each in guards] == [(5, "a", True), (2, "rank", False)]
    assert [(each.line, each.condition, each.loop) for each in stops] == [(4, "going", 4), (13, "d and e", 4)]
