"""The recorder by itself: its guard, its groups, and what it reads from the source."""

import signal

import pytest

from kit.format.settings import Settings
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


def test_a_group_that_gets_a_destroyed_groups_name_is_another_group(rank):
    for _ in range(2):
        group = rank.collectives.communicators.register(Creation("hash", (0, 1), 0, {"cpu": "gloo"}))
        rank.collectives.begin(None, group, Request("barrier"), [])

    assert len({each.communicator for each in rank.read().signatures}) == 2
