"""Check the fixed backend's speed targets. Each is a ratio of two step times that were interleaved in one run.

python tests/benchmarks/logging_cost.py [few] [many] [scaling]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.paths import ROOT

SCENARIO = ROOT / "kit" / "scenarios" / "logging_cost.py"
RUNS = {
    "few": "--keys 1 10 --steps 40 --rounds 11",
    "many": "--keys 100 --steps 20 --rounds 5",
    "scaling": "--keys 0 100 1000 --variants fixed_sync fixed_local --steps 40 --rounds 3",
}
# The slower side, the faster side, and the least that the first's step time may be over the second's.
RATIOS = [
    ("few", (1, "stock_sync"), (1, "fixed_sync"), 1),
    ("few", (10, "stock_sync"), (10, "fixed_sync"), 3),
    ("few", (10, "stock_local"), (10, "fixed_sync"), 1),
    ("few", (1, "stock_local"), (1, "fixed_local"), None),
    ("few", (10, "stock_local"), (10, "fixed_local"), None),
    ("many", (100, "stock_sync"), (100, "fixed_sync"), 10),
    ("many", (100, "stock_local"), (100, "fixed_sync"), 3),
    ("many", (100, "stock_local"), (100, "fixed_local"), None),
    ("scaling", (100, "fixed_sync"), (1000, "fixed_sync"), 0.1),
]


def measure(options):
    """The step time of each round, by key count and variant."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "cost.json"
        command = [sys.executable, SCENARIO, out, *options.split()]
        subprocess.run(command, cwd=folder, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True, timeout=900)
        return {(row["keys"], row["variant"]): row["rounds_ms"] for row in json.loads(out.read_text())["results"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", help=f"any of {', '.join(RUNS)}; all by default")
    runs = parser.parse_args().runs or list(RUNS)
    if unknown := set(runs) - set(RUNS):
        parser.error(f"no run is called {', '.join(sorted(unknown))}")
    missed = 0
    for run in runs:
        times = {side: statistics.median(rounds) for side, rounds in measure(RUNS[run]).items()}
        for (keys, variant), milliseconds in times.items():
            print(f"{keys:5} keys  {variant:12} {milliseconds:8.2f} ms")
        for slow, fast, least in (ratio[1:] for ratio in RATIOS if ratio[0] == run):
            ratio = times[slow] / times[fast]
            met = least is None or ratio >= least
            missed += not met
            verdict = "no target" if least is None else f"at least {least}: {'met' if met else 'MISSED'}"
            print(f"{slow[1]} with {slow[0]} / {fast[1]} with {fast[0]} = {ratio:.2f} ({verdict})")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
