"""What tracing adds to one all-reduce, beside Flight Recorder and beside a Python kernel that only redispatches."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import RANKTRACE

SCRIPT = Path(__file__).with_name("timed_call.py")
CALLS, BURSTS, WARM_UP = 200, 150, 5
MOST_EMPTY_KERNELS = 2
# For each variant: its command, and how many collectives Flight Recorder keeps.
VARIANTS = {
    "plain": ([sys.executable, SCRIPT], 0),
    "Flight Recorder": ([sys.executable, SCRIPT], 2000),
    "an empty kernel": ([sys.executable, SCRIPT, "empty-kernel"], 0),
    "ranktrace": ([*RANKTRACE, "run", SCRIPT], 0),
}


@contextlib.contextmanager
def started(command, recorded, folder):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_FR_BUFFER_SIZE": str(recorded)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as job:
        try:
            yield job
            job.communicate(timeout=60)
        finally:
            job.kill()


def microseconds(job):
    print(CALLS, file=job.stdin, flush=True)
    return float(job.stdout.readline().removeprefix("microseconds"))


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(started(*variant, folder)) for name, variant in VARIANTS.items()}
        turns = [{name: microseconds(job) for name, job in jobs.items()} for _ in range(WARM_UP + BURSTS)][WARM_UP:]
    print(f"an all-reduce takes {statistics.median(turn['plain'] for turn in turns):.1f} µs of the calling thread")
    added = {}
    for name in list(VARIANTS)[1:]:
        low, added[name], high = statistics.quantiles([turn[name] - turn["plain"] for turn in turns], n=4)
        print(f"{name} adds {added[name]:.1f} µs (quartiles {low:.1f} to {high:.1f})")
    ratio = added["ranktrace"] / added["an empty kernel"]
    print(f"that is {ratio:.2f} times the empty kernel (target {MOST_EMPTY_KERNELS})")
    return int(ratio > MOST_EMPTY_KERNELS)


if __name__ == "__main__":
    sys.exit(main())
