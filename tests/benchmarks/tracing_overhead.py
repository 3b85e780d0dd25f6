"""What tracing costs a training step: `python -m tests.benchmarks.tracing_overhead [small] [large] [fsdp2]`."""

import sys

from tests.benchmarks.turns import SCRIPT, Workload, overhead, timed_job
from tests.support.jobs import RANKTRACE

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LIGHTNING, FSDP2 = [sys.executable, SCRIPT], [*TORCHRUN, "--nproc-per-node=2", SCRIPT.with_name("timed_fsdp.py")]
# By model: its command, its layers and their width, and each workload with the most overhead allowed. Weights are
# checked every 16 steps, so each burst of the small model has a check. The large one is timed in its first steps,
# which all have one.
MODELS = {
    "small": (
        LIGHTNING,
        1,
        32,
        {
            Workload("toy step, six collectives", 0, 16, 200): 0.05,
            Workload("50 ms step", 45, 16, 60): 0.01,
            Workload("70 ms step", 65, 16, 40): 0.01,
        },
    ),
    "large": (LIGHTNING, 150, 816, {Workload("100 million parameters", 0, 1, 28, warm_up=3): 0.01}),
    "fsdp2": (FSDP2, 40, 256, {Workload("FSDP2 step, 120 collectives", 0, 3, 60): 0.01}),
}


def main():
    missed = False
    for name in sys.argv[1:] or MODELS:
        command, layers, width, targets = MODELS[name]
        with (
            timed_job(command, layers, width) as plain,
            timed_job([*RANKTRACE, "run", "--", *command], layers, width) as traced,
        ):
            for workload, allowed in targets.items():
                if overhead(plain, traced, workload) > allowed:
                    print(f"  that misses the target of {allowed:.0%}")
                    missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
