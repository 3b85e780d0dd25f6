"""Finds ranks by what launchers leave in their environments. These processes are real, and too light to hold torch."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kit import RanktraceError
from kit.launch.attaching import attach_to
from kit.processes import kill_all
from kit.untraced.attach.discovery import find_job
from kit.untraced.attach.numbering import number_ranks
from kit.untraced.attach.spy import PySpy
from tests.support import jobs

PR_CAPBSET_DROP, CAP_SYS_PTRACE = 24, 19
# Starts a child for each further argument, with those variables. Then it lets anyone read it, and says its pid.
PROGRAM = """
import ctypes, os, subprocess, sys, time
for variables in sys.argv[2:]:
    own = dict(each.split("=") for each in variables.split())
    child = subprocess.Popen([*sys.orig_argv[:4], "pass"], env=os.environ | own, stdout=subprocess.PIPE, text=True)
    print(child.stdout.readline().strip(), end=" ")
libc = ctypes.CDLL(None)
libc.prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)
exec(sys.argv[1])
print(os.getpid(), flush=True)
time.sleep(180)
"""


@pytest.fixture
def start():
    """Returns the pids of the children, and last the process's own."""
    with contextlib.ExitStack() as stack:

        def start(*children, then="pass", inherited=(), **variables):
            command = [sys.executable, "-S", "-c", PROGRAM, then, *children]
            environment = {name: str(value) for name, value in variables.items()}
            environment["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, pass_fds=inherited)
            stack.enter_context(process)
            stack.callback(kill_all, [psutil.Process(process.pid)])
            return list(map(int, process.stdout.readline().split()))

        yield start


def ranks_of(pid):
    return {rank: each.pid for rank, each in number_ranks(find_job(pid, PySpy())).ranks.items()}


def torchrun(*ranks, world=2, run=0):
    shared = f"WORLD_SIZE={world} LOCAL_WORLD_SIZE=2 MASTER_PORT=29500 TORCHELASTIC_RUN_ID={os.getpid()}-{run}"
    return [f"RANK={rank} LOCAL_RANK={rank % 2} {shared}" for rank in ranks]


def task(number, step=0, **more):
    return dict(SLURM_JOB_ID=os.getpid(), SLURM_STEP_ID=step, SLURM_PROCID=number, SLURM_STEP_NUM_TASKS=2, **more)


def test_torchrun_on_a_second_node_under_srun_beside_another_job(start):
    first, second, launcher = start(*torchrun(2, 3, world=4), **task(1))
    start(*torchrun(2, 3, world=4, run=1), **task(1, step=1))

    assert ranks_of(launcher) == ranks_of(second) == {2: first, 3: second}


def test_tasks_are_found_from_srun_or_a_task_or_its_helper(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (srun,) = start(then="libc.prctl(15, b'srun')", inherited=[listener.fileno()])
        port = listener.getsockname()[1]
    helper, first = start("", **task(0, SLURM_SRUN_COMM_PORT=port))
    (second,) = start(**task(1, SLURM_SRUN_COMM_PORT=port))
    start(**task(1, step=1))

    assert ranks_of(srun) == ranks_of(second) == ranks_of(helper) == {0: first, 1: second}


def test_lightnings_first_rank_on_a_second_node(start):
    second, first = start("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4")

    assert ranks_of(first) == ranks_of(second) == {2: first, 3: second}


def test_a_pid_that_is_no_job(start):
    (batch_script,) = start(SLURM_PROCID=0, SLURM_JOB_ID=1, SLURM_NTASKS=2)

    with pytest.raises(RanktraceError, match="no part of a distributed PyTorch job: give the pid"):
        attach_to(batch_script)


@pytest.mark.parametrize("pid", [2**22 + 1, 10**30, -1, 0])
def test_a_pid_that_does_not_exist(pid):
    with pytest.raises(RanktraceError, match=f"there is no process {pid} "):
        attach_to(pid)


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "mine").touch()

    with pytest.raises(RanktraceError, match="choose another --out"):
        attach_to(os.getpid(), tmp_path)


def test_without_py_spy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    with pytest.raises(RanktraceError, match="pip install py-spy"):
        attach_to(os.getpid())


def test_a_refused_ptrace(start, tmp_path):
    (rank,) = start(then="libc.prctl(4, 0, 0, 0, 0)", RANK=0, WORLD_SIZE=2)  # No longer dumpable.
    libc = ctypes.CDLL(None)

    def without_privilege():
        libc.prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0)

    with jobs.started(tmp_path, "attach", rank, preexec_fn=without_privilege) as attach:
        said = attach.communicate(timeout=jobs.DEADLINE_S)[0]
    py_spy = subprocess.run  # py-spy's own refusal, as under Yama, where /proc can still be read.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RanktraceError, match="ptrace_scope=0"):
        patch.setattr(subprocess, "run", lambda *words, **given: py_spy(*words, **given, preexec_fn=without_privilege))
        PySpy().threads(rank)

    assert (attach.returncode, said.count("\n")) == (2, 1)
    assert "ptrace was refused" in said
    assert list(Path(tmp_path).iterdir()) == []
