"""The probe's bookkeeping for work on a GPU, against a stand-in for CUDA's streams. tests/gpu has the real thing."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kit.format.records import State
from kit.format.settings import Settings
from kit.probe import device
from kit.probe.collectives import Collectives, Request
from kit.probe.recorder import Recorder
from kit.sources.run_folder import FolderReader

GPU_TENSOR = SimpleNamespace(is_cuda=True, dtype=torch.float32, shape=(4,), numel=lambda: 4, device=0)


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(stream="default", caught_up=False)
    event = SimpleNamespace(record=lambda stream: None, query=lambda: state.caught_up)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: state.stream)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setattr(device, "watch_captures", lambda: None)
    return state


def test_a_collective_is_open_until_its_stream_gets_to_it(tmp_path, cuda):
    (tmp_path / "trace").mkdir()
    recorder = Recorder(Settings(str(tmp_path), "test", ""))
    recorder.open(0, 2)
    collectives = Collectives(recorder)
    channel = collectives.register("0", (0, 1), "cpu:gloo,cuda:nccl", None)

    def issue(work=None):
        call = collectives.begin(sys._getframe(), channel, Request("all_reduce", [GPU_TENSOR]))
        collectives.issued(call, "all_reduce", work)

    def trace():
        recorder.poll()
        return FolderReader([tmp_path]).read().attempt.traces[0]

    issue()
    issue(SimpleNamespace(is_completed=lambda: cuda.caught_up))
    assert trace().calls["state"].tolist() == [State.WAITING, State.OUTSTANDING]
    assert trace().signatures[0].on_device
    assert "several_streams" not in trace().process

    cuda.stream = "side"
    issue()
    cuda.caught_up = True
    assert trace().calls["state"].tolist() == [State.DONE] * 3
    assert (trace().process["several_streams"], trace().process["device"]) == (True, "a GPU")
