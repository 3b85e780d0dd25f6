"""SLURM's signals reach the same processes traced as untraced, and the job ends in the same way."""

import json
import time

import pytest

from tests.slurm.batch import BatchJob, slurm
from tests.support import jobs

PROGRAM = jobs.PROGRAMS / "signals.py"
TRACED = "ranktrace run --out run"


def both_ways(folder, line, *options, tasks):
    """`line` has a place for what runs the script."""
    pair = [
        BatchJob(folder / name, f"#!/bin/bash\n{line.format(runner)}\n", *options)
        for name, runner in (("untraced", "python"), ("traced", TRACED))
    ]
    for job in pair:
        job.wait_for_files("ready-*", 2 * tasks)
    return pair


def logged(job):
    log = job.folder / "signals.log"
    return sorted(log.read_text().splitlines()) if log.exists() else []


def wait_for(job, line):
    job.wait_until(lambda: line in logged(job), f"{line} is logged")
    time.sleep(0.5)  # A signal that comes twice must not be merged with the next.


def outcome(job):
    return json.loads((job.folder / "run" / "verdict.json").read_text())["outcome"]


@pytest.mark.parametrize(("ending", "status"), [([], 0), (["--signal=TERM"], 99)], ids=["cancelled", "told to end"])
def test_tasks_are_warned_and_then_have_time_to_save(tmp_path, ending, status):
    line = f"srun {{}} {PROGRAM} 5 {status}"
    plain, traced = both_ways(tmp_path, line, "--nodes=2", "--ntasks-per-node=2", tasks=4)

    for job in (plain, traced):
        slurm("scancel", "--signal=USR1", job.id)
        wait_for(job, "3 task SIGUSR1")
        slurm("scancel", *ending, job.id)

    assert traced.finish() == plain.finish(), traced.log
    assert not status or traced["ExitCode"] == "99:0"
    assert logged(traced) == logged(plain)
    assert [line for line in logged(traced) if "saved" in line] == [f"{task} saved" for task in range(4)]
    assert outcome(traced) == "interrupted"


def test_signals_for_the_batch_script_and_for_its_process_group(tmp_path):
    plain, traced = both_ways(tmp_path, f"exec {{}} {PROGRAM} 4 3", tasks=1)

    for job in (plain, traced):
        for way, name in (("--batch", "USR1"), ("--full", "USR2"), ("--batch", "TERM")):
            slurm("scancel", way, f"--signal={name}", job.id)
            wait_for(job, f"0 task SIG{name}")

    assert traced.finish() == plain.finish() == ("FAILED", "3:0")
    assert logged(traced) == logged(plain)
    assert "0 worker SIGUSR1" not in logged(traced)
    assert "0 worker SIGUSR2" in logged(traced)


def test_a_warning_of_the_time_limit_and_a_job_that_is_too_slow_to_end(tmp_path):
    line = f"srun {{}} {PROGRAM} 100 0"
    plain, traced = both_ways(tmp_path, line, "--time=3", "--signal=USR1@165", tasks=1)

    for job in (plain, traced):
        wait_for(job, "0 task SIGUSR1")
        slurm("scancel", job.id)

    assert traced.finish() == plain.finish()
    assert logged(traced) == logged(plain)
    assert "0 saved" not in logged(traced)
    assert outcome(traced) == "interrupted"
