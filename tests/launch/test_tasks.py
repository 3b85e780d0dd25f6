"""A launcher for each rank, as under `srun`: one on each node watches, and only for its own job."""

import contextlib
import re
import time
from collections import defaultdict
from pathlib import Path

import kit
from tests.support import jobs

PRELUDE = """
import os, pathlib, sys, time, torch, torch.distributed as dist
rank, world, name = int(os.environ["TEST_RANK"]), int(os.environ["TEST_WORLD"]), sys.argv[1]
dist.init_process_group("gloo", init_method=f"file://{os.path.abspath(name)}", rank=rank, world_size=world)
dist.barrier()
pathlib.Path(f"ready-{name}-{rank}").touch()

def train_until(file):
    done = torch.zeros(1)
    while not done:
        time.sleep(0.05)
        done += os.path.exists(file)
        dist.all_reduce(done)
"""
LOG_OPENS = """
import os, sys
log = os.open(f"opens-{os.environ['TEST_RANK']}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
sys.addaudithook(lambda event, args: event == "open" and os.write(log, f"{args[0]}\\n".encode()))
"""


def start(stack, folder, name, environment, *options, prelude=""):
    words = "run", "--timeout", jobs.DEADLINE_S, *options, "train.py", name
    return stack.enter_context(jobs.started(folder, *words, env=environment, forked=True, prelude=prelude))


def task(number, node, rank, world):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "6", "SLURM_PROCID": str(number)}
    return step | {"SLURMD_NODENAME": node, "TEST_RANK": str(rank), "TEST_WORLD": str(world)}


def wait_until_ready(folder, name, ranks):
    jobs.wait_until(lambda: len(list(folder.glob(f"ready-{name}-*"))) == ranks, "the ranks have met")


def statuses(launchers):
    for launcher in launchers:
        launcher.communicate(timeout=jobs.DEADLINE_S + 30)
    return [launcher.returncode for launcher in launchers]


def test_opens_grow_linearly_and_a_deadlock_ends_every_task(tmp_path):
    (tmp_path / "train.py").write_text(
        PRELUDE + "train_until('hang')\ndist.barrier() if rank == 4 else dist.all_reduce(torch.ones(1))\n"
    )
    with contextlib.ExitStack() as stack:
        tasks = [task(rank, f"n{rank // 3}", rank, 6) for rank in range(6)]
        launchers = [start(stack, tmp_path, "job", each, "--out", "run", prelude=LOG_OPENS) for each in tasks]
        wait_until_ready(tmp_path, "job", 6)
        time.sleep(1.5)
        for rank in range(6):
            (tmp_path / f"opens-{rank}").write_text("")
        began = time.monotonic()
        time.sleep(2.5)
        opens = [(tmp_path / f"opens-{rank}").read_text().splitlines() for rank in range(6)]
        seconds = time.monotonic() - began
        (tmp_path / "hang").touch()

        assert statuses(launchers) == [1] * 6

    run = kit.load(tmp_path / "run")
    jobs.assert_ended_by_watcher(run)
    assert run.findings[0].places[0].source.startswith("dist.barrier() if rank == 4")
    assert jobs.survivors(tmp_path) == []
    rank_of = {trace.process.launch: trace.rank for trace in run._recording.traces}
    ranks_read = defaultdict(set)
    for reader, paths in enumerate(opens):
        for path in paths:
            ranks_read[reader] |= {rank_of[each] for each in re.findall("|".join(rank_of), Path(path).name)}
    assert all(rank // 3 == reader // 3 for reader, ranks in ranks_read.items() for rank in ranks)
    assert sorted(map(len, ranks_read.values())) == [1, 1, 1, 1, 3, 3]
    assert sum(map(len, opens)) / seconds < 60 * len(tasks)


def test_a_watcher_ends_only_the_stuck_world_and_another_launcher_takes_over_when_it_ends(tmp_path):
    (tmp_path / "train.py").write_text(
        PRELUDE + "train_until(name + '-go')\nif name != 'healthy': dist.recv(torch.ones(1), 1 - rank)\n"
    )
    with contextlib.ExitStack() as stack:
        worlds = {}
        for number, name in enumerate(["healthy", "stuck", "stuck-later"]):
            tasks = [task(2 * number + rank, "n1", rank, 2) for rank in range(2)]
            worlds[name] = [start(stack, tmp_path, name, each, "--out", "run") for each in tasks]
            wait_until_ready(tmp_path, name, 2)

        for name, launchers in [(name, worlds[name]) for name in ("stuck", "healthy", "stuck-later")]:
            assert [launcher.poll() for launcher in launchers] == [None, None]
            (tmp_path / f"{name}-go").touch()
            statuses(launchers)

    launches = kit.load(tmp_path / "run")._recording.launches
    assert [launch.status for launch in launches[:2]] == [0, 0]
    assert [launch.stopped for launch in launches[:2]] == [None, None]
    assert "deadlock" in [launch.stopped for launch in launches[2:4]]
    assert "deadlock" in [launch.stopped for launch in launches[4:]]


def test_patience_ends_a_rank_that_is_stuck_on_another_node_and_shows_its_workers_stack(tmp_path):
    (tmp_path / "train.py").write_text(
        PRELUDE + "if rank == 1:\n"
        "    if os.fork() == 0:\n"
        "        time.sleep(1000)  # the worker\n"
        "    os.wait()\n"
        "dist.barrier()\n"
    )
    with contextlib.ExitStack() as stack:
        tasks = [task(rank, f"n{rank}", rank, 2) for rank in range(2)]

        assert statuses([start(stack, tmp_path, "job", each, "--out", "run", "--patience", 1) for each in tasks]) == [
            1,
            1,
        ]

    run = kit.load(tmp_path / "run")
    jobs.assert_ended_by_watcher(run, "stalled")
    (stack,) = run._recording.attempt.traces[1].heartbeat.worker_stacks
    assert stack[-1].source.endswith("# the worker")
    assert jobs.survivors(tmp_path) == []


def test_another_jobs_deadlock_does_not_end_a_multi_node_job(tmp_path):
    """Two jobs run one script from one folder, with the usual port on different head nodes."""
    (tmp_path / "train.py").write_text(
        PRELUDE + "dist.recv(torch.ones(1), 1 - rank) if name == 'stuck' else train_until('saved')\n"
        "dist.destroy_process_group()\n"
    )
    with contextlib.ExitStack() as stack:

        def start_nodes(name, head):
            shared = {"MASTER_ADDR": head, "MASTER_PORT": "29500", "TEST_WORLD": "2"}
            return [start(stack, tmp_path, name, shared | {"NODE_RANK": node, "TEST_RANK": node}) for node in "01"]

        healthy = start_nodes("healthy", "127.0.0.1")
        wait_until_ready(tmp_path, "healthy", 2)
        assert statuses(start_nodes("stuck", "127.0.0.2")) == [1, 1]
        (tmp_path / "saved").touch()
        assert statuses(healthy) == [0, 0]

    runs = {run.outcome: run for run in map(kit.load, (tmp_path / "runs").iterdir())}
    assert runs.keys() == {"completed", "deadlock"}
    jobs.assert_ended_by_watcher(runs["deadlock"])
