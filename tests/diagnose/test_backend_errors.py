"""The texts are written here, in the shape that the sources of torch and NCCL give them."""

import signal

import pytest

import kit
from kit.diagnose.endings import Fate, endings
from kit.format import backend_errors, ownership
from kit.reader.rank_output import find_device_error
from tests.support.log_writer import START, torchrun_end, traceback
from tests.support.synthetic import Op, Simulation, end, world

RESULTS = {
    "unhandled cuda error": "ncclUnhandledCudaError: Call to CUDA function failed.",
    "unhandled system error": "ncclSystemError: System call (e.g. socket, malloc) or external library call failed.",
    "invalid usage": "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    "remote process exited": "ncclRemoteError: A call failed possibly due to a network error.",
}
CAUSES = [
    ("unhandled cuda error", "Cuda failure 2 'out of memory'", True),
    ("unhandled system error", "Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)", True),
    ("invalid usage", "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", True),
    ("unhandled system error", "socketStartConnect: Connect to 10.0.0.2<4001> failed : Connection refused", False),
    ("remote process exited", "NET/IB: Got completion from peer 10.0.0.2<4001> with status=12", False),
]
every_cause = pytest.mark.parametrize(("result", "cause", "is_local"), CAUSES)


def error(result, cause, place=" in: NCCLUtils.cpp:94,"):
    return f"NCCL error{place} {result}, NCCL version 2.28.9\n{RESULTS[result]}\nLast error:\n{cause}"


@every_cause
def test_the_cause_says_whose_fault_it_is_and_survives_a_long_message(result, cause, is_local):
    frames = "\nframe #0: c10::Error::Error" * 200
    for message in (error(result, cause) + frames, frames + error(result, cause)):
        kept = backend_errors.shortened(message, 2000)

        assert len(kept) <= 2000
        assert (backend_errors.gist(kept), backend_errors.is_local(kept)) == (f"NCCL error: {cause}", is_local)


def test_a_timeout_is_no_ranks_own_fault_and_rocms_error_is():
    assert not backend_errors.is_local("Watchdog caught collective operation timeout")
    assert backend_errors.is_local("HIP error: an illegal memory access was encountered")


@every_cause
def test_a_log_gives_the_cause(tmp_path, result, cause, is_local):
    first, *rest = error(result, cause).splitlines()
    lines = traceback(f"torch.distributed.DistBackendError: {first}", 1, "all_reduce")
    lines += [line for text in rest for line in ("[rank0]: waiting", f"[rank1]: {text}")]
    (tmp_path / "job.out").write_text("\n".join([*START, *lines, *torchrun_end({1: 1}, 2)]))

    finding = kit.load(tmp_path / "job.out").verdict.findings[0]

    assert cause in "\n".join([finding.headline, *finding.notes])
    assert finding.ranks == ([1] if is_local else [])


@every_cause
def test_so_does_the_output_of_a_rank_that_the_watchdog_aborted(tmp_path, result, cause, is_local):
    last_words = f"[E101] watchdog thread terminated with exception: {error(result, cause, ':')}\nException raised from"
    (tmp_path / "rank1.log").write_text(last_words)
    recording = Simulation([[Op("barrier", world(2), 1)]] * 2).finish()
    end(recording.traces[1], status=-signal.SIGABRT, time=1000, device_error=find_device_error(tmp_path, 1))

    ending = endings(recording.attempt)[1]

    assert (str(ending), ending.fate) == (f"died: NCCL error: {cause}", Fate.FAILED if is_local else Fate.TAKEN_DOWN)


def test_generated_code_is_not_the_users_wherever_its_cache_is(tmp_path, monkeypatch):
    from torch._inductor.codecache import write

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    _, generated = write("def call(args): pass", "py")

    assert generated.startswith(str(tmp_path))
    assert not ownership.is_users(generated)
    assert ownership.is_users(str(tmp_path / "train.py"))
