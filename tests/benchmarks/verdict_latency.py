"""From the last rank blocking to verdict.json, every rank reaped: `python -m tests.benchmarks.verdict_latency`."""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.support import jobs

TARGET_S = 0.35
ROUNDS = 5
HANGS = [
    ("a mismatch", jobs.TRAINERS, "ReadOnOneRank", "ddp"),
    ("a wait inside DDP's C++", jobs.PLAIN, "uneven_batches", 2),
    ("a cycle across groups", jobs.PLAIN, "groups_in_opposite_orders", 3),
]


def latency(*program):
    with tempfile.TemporaryDirectory() as folder:
        run = jobs.run(Path(folder), *program, forked=False)
        jobs.assert_ended_by_watcher(run)
        blocked = max(int(trace.calls["start"].max()) for trace in run._recording.attempt.traces.values())
        return ((run.folder / "verdict.json").stat().st_mtime_ns - blocked) / 1e9


def main():
    worst = 0.0
    for name, *program in HANGS:
        seconds = [latency(*program) for _ in range(ROUNDS)]
        median = statistics.median(seconds)
        print(f"{name}: {median:.2f} s, from {min(seconds):.2f} to {max(seconds):.2f} (at most {TARGET_S:g})")
        worst = max(worst, median)
    return int(worst > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
