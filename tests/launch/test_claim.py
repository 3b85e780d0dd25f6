"""Which launchers share a run folder: those of one job, also after a requeue, and no others."""

import os
import sys
from unittest import mock

import pytest

import kit
from kit.launch.node.claim import claim_folder
from kit.launch.node.identity import identify
from kit.launch.options import Options
from tests.support import jobs

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
NODE = {"NODE_RANK": "0", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def claim(environment, flags="", out=None):
    options = Options.checked(command=[sys.executable, *flags.split(), "train.py"], out=out, exact_out=True)
    with mock.patch.dict(os.environ, environment):
        return claim_folder(options, identify(options))


@pytest.mark.parametrize(
    ("first", "peer", "stranger"),
    [
        ((NODE,), (NODE | {"NODE_RANK": "1"},), (NODE | {"MASTER_ADDR": "node8"},)),
        ((STEP,), (STEP | {"SLURM_PROCID": "1"},), (STEP | {"SLURM_JOB_ID": "8", "SLURM_PROCID": "1"},)),
        (({}, "--nnodes 2 --master-addr a"), ({}, "--nnodes=2 --master_addr=a"), ({}, "--nnodes 2 --master-addr b")),
        tuple(({}, f"--nnodes 2 --rdzv-endpoint {host}:29500") for host in "aab"),
        tuple(({"PET_NNODES": "2", "PET_MASTER_ADDR": host},) for host in "aab"),
    ],
)
def test_a_default_folder_is_shared_only_within_a_job(first, peer, stranger):
    assert claim(*first) == claim(*peer) != claim(*stranger)


def test_nodes_that_are_given_one_folder_may_know_their_head_by_different_names():
    assert claim(NODE, out="run") == claim(NODE | {"NODE_RANK": "1", "MASTER_ADDR": "10.0.0.1"}, out="run")


def test_a_task_may_start_after_another_has_written_a_verdict_but_not_twice():
    folder = claim(STEP, out="run")
    (folder / "verdict.json").touch()

    assert claim(STEP | {"SLURM_PROCID": "1"}, out="run") == folder
    with pytest.raises(kit.RanktraceError, match="not empty"):
        claim(STEP, out="run")


@pytest.mark.parametrize("job", [STEP, {"SLURM_JOB_ID": "7"}], ids=["a step", "one launcher"])
def test_only_the_same_job_continues_in_a_folder_and_only_once_for_each_requeue(job):
    folder = claim(job, out="run")

    for restart in "12":
        assert claim(job | {"SLURM_RESTART_COUNT": restart}, out="run") == folder
    for other in ({}, {"SLURM_RESTART_COUNT": "2"}, {"SLURM_RESTART_COUNT": "3", "SLURM_JOB_ID": "8"}):
        with pytest.raises(kit.RanktraceError, match="not empty"):
            claim(job | other, out="run")


def test_a_requeued_job_loses_nothing_of_its_first_attempt(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, torch.distributed as dist\n"
        "restart = os.environ['SLURM_RESTART_COUNT']\n"
        "print('start', restart)\n"
        "rank = int(os.fork() == 0)\n"
        "dist.init_process_group('gloo', store=dist.FileStore('store' + restart, 2), rank=rank, world_size=2)\n"
        "dist.barrier()\n"
        "assert (restart, rank) != ('0', 0), 'first try'\n"
        "dist.destroy_process_group()\n"
        "rank or os.wait()\n"
    )
    runs = []
    for restart in "01":
        with mock.patch.dict(os.environ, SLURM_JOB_ID="7", SLURM_RESTART_COUNT=restart):
            runs.append(jobs.run(tmp_path, "train.py"))

    first, second = runs
    assert (first.outcome, second.outcome, second.folder) == ("crashed", "completed", first.folder)
    assert second.findings[0].headline == "attempt 1 of 2: crash: rank 0 raised AssertionError: first try"
    assert [line for line in second.output(0).splitlines() if line.startswith("start")] == ["start 0", "start 1"]
    assert '"outcome": "crashed"' in (second.folder / "verdict-before-restart-1.json").read_text()
