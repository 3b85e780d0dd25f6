"""The probe's bookkeeping for work on a GPU, with made-up streams. tests/nccl runs torch's real process group."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

from kit.format.entries import ContextKind
from kit.format.records import State
from kit.probe.capture.collectives import Request
from kit.probe.capture.torch_internals import Creation

GPU = torch.device("cuda", 0)
GPU_TENSOR = SimpleNamespace(dtype=torch.float32, shape=(4,), device=GPU)


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(stream=0, caught_up=False)
    event = SimpleNamespace(record=lambda stream: None, query=lambda: state.caught_up)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(device=GPU, cuda_stream=state.stream))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    return state


def test_a_collective_is_open_until_its_stream_gets_to_it(rank, cuda):
    collectives = rank.collectives
    group = collectives.communicators.register(Creation("0", (0, 1), 0, {"cpu": "gloo", "cuda": "nccl"}))

    def issue(work=None):
        request = Request("all_reduce", synchronous=work is None)
        collectives.issued(collectives.begin(sys._getframe(), group, request, [GPU_TENSOR]), request, work)

    def streams():
        return [number for number, each in rank.read().contexts.items() if each.kind is ContextKind.STREAM]

    issue()
    issue(SimpleNamespace(is_completed=lambda: cuda.caught_up))
    trace = rank.read()
    assert trace.calls["state"].tolist() == [State.WAITING, State.OUTSTANDING]
    assert (trace.signatures[0].on_device, trace.signatures[0].communicator.backend) == (True, "nccl")
    assert streams() == [trace.calls["waiter"][0]]

    cuda.stream = 7
    issue()
    cuda.caught_up = True
    assert rank.read().calls["state"].tolist() == [State.DONE] * 3
    assert (len(streams()), rank.read().process.device) == (2, "a GPU")
