"""The probe's parts that need no job."""

import contextlib
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import tqdm

from kit.format import ownership
from kit.format.records import State
from kit.probe import threads
from kit.probe.adapters.lightning_labels import LightningLabels
from kit.probe.adapters.loops import Loops
from kit.probe.adapters.values import Values
from kit.probe.capture import instructions, torch_internals
from kit.probe.capture.collectives import Request
from kit.probe.capture.torch_internals import Creation
from kit.probe.sampling import Sampler
from tests.programs import torch_surface
from tests.support import jobs


@pytest.fixture
def group(rank):
    return rank.collectives.communicators.register(Creation("0", (0, 1), 0, {"cpu": "gloo"}))


@pytest.fixture
def any_work(monkeypatch):
    """The probe follows only torch's own Works, which cannot be made without a job."""
    monkeypatch.setattr(torch_internals, "is_native", lambda work: True)


def test_the_probe_knows_every_collective_and_every_way_to_make_a_group():
    assert list(torch_surface.unknown()) == []


def test_polling_is_linear_in_the_open_operations(rank, group, any_work):
    polls, request = [], Request("all_reduce")
    for _ in range(500):
        work = SimpleNamespace(is_completed=lambda: polls.append(None))
        rank.collectives.issued(rank.collectives.begin(None, group, request, [torch.ones(1)]), request, work)

    assert len(polls) == 499


def test_thousands_of_messages_are_followed_and_only_the_script_keeps_their_works(rank, group, any_work):
    collectives, request = rank.collectives, Request("send", peer=1)
    works = [threading.Event() for _ in range(5001)]
    for work in works:
        collectives.issued(collectives.begin(None, group, request, [torch.ones(1)]), request, work)

    dropped = weakref.ref(works.pop(0))
    for work in works:
        collectives.following.end_wait(collectives.following.begin_wait(work, None))

    assert dropped() is None
    assert rank.read().calls["state"].tolist() == [State.OUTSTANDING] + [State.DONE] * 5000


def test_a_rejected_call_takes_no_position_and_is_not_a_peers_fault(rank, group):
    error, request = ValueError("bad argument"), Request("barrier")
    rank.collectives.refused(rank.collectives.begin(None, group, request, []), request, error)
    rank.collectives.begin(None, group, request, [])

    assert rank.read().calls[["state", "position"]].tolist() == [(State.WITHDRAWN, 1), (State.OUTSTANDING, 1)]
    assert not vars(error)


def test_labels_belong_to_the_thread_that_set_them(rank, group):
    rank.recorder.local.state.meeting = "the end of the step"
    rank.recorder.local.state.reducing = threads.Reducing("loss", "step", None)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(rank.collectives.begin, None, group, Request("barrier"), []).result()

    site = rank.read().collective(0).site
    assert (site.meeting, site.key) == ("", "")


def test_only_threads_that_are_known_to_be_harmless_are_left_out():
    sampler = Sampler()

    def may_issue(thread):
        return threads.may_issue_collective(thread.name, sampler.take().stack(thread.ident))

    timer, monitor = threading.Timer(60, print), tqdm.TMonitor(tqdm.tqdm, 60)
    timer.start()
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(sampler.forget)
        stack.callback(timer.cancel)
        stack.callback(monitor.exit)
        worker = pool.submit(threading.current_thread).result()

        jobs.wait_until(lambda: not may_issue(worker) and not may_issue(monitor), "both are idle", timeout=10)
        assert may_issue(timer)


class Witness:
    """Notes what its caller is found to be calling."""

    def __call__(self, *args, **kwargs):
        caller = sys._getframe().f_back
        self.callee = instructions.callee(caller.f_code, caller.f_lasti)
        return True

    item = __bool__ = __add__ = __call__


@pytest.mark.parametrize(
    ("source", "callee"),
    [
        ("x.item()", ".item"),
        ("str(x.item(len('ab'), -1, key=[1, 2]))", ".item"),
        ("float(str(1).strip())", "float"),
        ("1 if x else 2", "bool"),
        ("x + 1", instructions.OPERATOR),
    ],
)
def test_what_a_frame_is_calling_is_read_from_its_bytecode(source, callee):
    witness = Witness()

    eval(source, {"x": witness, "float": witness})

    assert witness.callee == callee


def test_a_lightning_that_lacks_a_name_is_still_traced_and_says_what_is_lost(rank):
    recorder = rank.recorder

    LightningLabels("future_lightning", recorder, Loops(recorder), Values(recorder), None).watch()

    assert not recorder.broken
    assert "logged values in this version of future_lightning" in rank.read().limits[0]


def test_whose_a_file_is_depends_on_what_lies_around_it(tmp_path):
    owners = {
        "pytorch_lightning/train.py": True,
        "pytorch_lightning/core/model.py": True,
        "examples/torch/distributed/train.py": True,
        "checkout/torchmetrics/metric.py": False,
        "target/helper/__init__.py": False,
        "target/helper/inner/tools.py": False,
        "target/single.py": False,
        "target/train.py": True,
    }
    for name in (*owners, "target/helper-1.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("helper/__init__.py,,\nsingle.py,,\n")

    assert {name: ownership.is_users(str(tmp_path / name)) for name in owners} == owners
    assert ownership.installed_root(str(tmp_path / "target/helper/inner/tools.py")) == f"{tmp_path}/target/helper/"


def test_a_file_on_another_machine_is_judged_by_its_path():
    owners = {
        "/elsewhere/pytorch_lightning/train.py": True,
        "/elsewhere/pytorch_lightning/trainer/trainer.py": False,
        "/elsewhere/torch/distributed/distributed_c10d.py": False,
        "/elsewhere/site-packages/anything/tools.py": False,
    }

    assert {name: ownership.is_users(name) for name in owners} == owners
