"""From the last rank blocking to verdict.json, every rank reaped: `python -m tests.benchmarks.verdict_latency`."""

import sys
import tempfile
from pathlib import Path

from tests import jobs

TARGET_S = 1.0
HANGS = [
    ("a mismatch", jobs.TRAINERS, "ReadOnOneRank", "ddp"),
    ("a wait inside DDP's C++", jobs.PLAIN, "uneven_batches", 2),
    ("a cycle across groups", jobs.PLAIN, "groups_in_opposite_orders", 3),
]


def main():
    worst = 0.0
    for name, *program in HANGS:
        with tempfile.TemporaryDirectory() as folder:
            run = jobs.run(Path(folder), *program)
            assert run.outcome == "deadlock", run
            blocked = max(int(trace.calls["start"].max()) for trace in run._recording.attempt.traces.values())
            seconds = ((run.folder / "verdict.json").stat().st_mtime_ns - blocked) / 1e9
        print(f"{name}: {seconds:.2f} s (at most {TARGET_S:g})")
        worst = max(worst, seconds)
    return int(worst > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
