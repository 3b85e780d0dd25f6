"""What is left when NCCL's watchdog aborts a rank, in the forms of torch 2.14 and 2.16."""

import signal

import pytest

from kit.format.records import State
from kit.reader.rank_output import find_device_error
from kit.reader.worlds import reopen_cancelled
from tests.support.synthetic import Op, Simulation, end, world


@pytest.mark.parametrize(
    "before", ["watchdog thread terminated with exception: ", "what():  CUDA error during end event query: "]
)
def test_the_devices_error_is_read_from_the_watchdogs_last_words(tmp_path, before):
    (tmp_path / "rank1.log").write_text(f"step 3\n{before}CUDA error: device-side assert triggered\nframe #0\n")

    assert find_device_error(tmp_path, 1) == "CUDA error: device-side assert triggered"


@pytest.mark.parametrize(("status", "state"), [(-signal.SIGABRT, State.WAITING), (0, State.DONE)])
def test_a_collective_that_a_peer_never_issued_did_not_finish_on_an_aborted_rank(status, state):
    reduce = Op("all_reduce", world(2, backend="nccl"), 1)
    attempt = Simulation([[reduce, reduce], [reduce]], on_device=True).finish().attempt
    waiting = attempt.traces[0]
    waiting.calls["state"] = State.DONE  # Its stream was freed.
    end(waiting, status=status)

    reopen_cancelled(attempt)

    assert waiting.calls["state"].tolist() == [State.DONE, state]
