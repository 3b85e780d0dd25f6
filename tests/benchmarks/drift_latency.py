"""How many steps pass before a drift is printed: `python -m tests.benchmarks.drift_latency`."""

import re
import sys
import tempfile
from pathlib import Path

from tests.support import jobs

MOST_STEPS, FAULT_AT = 100, 211
STEP_MS = (5, 20)
# A bypass takes longest, since the script gets 32 steps in which to average the weights itself.
SCRIPT = f"""
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(dist.get_rank())
for step in range(1, 2000):
    optimizer.zero_grad()
    (model if step < {FAULT_AT} else model.module)(torch.randn(4, 4)).pow(2).mean().backward()
    optimizer.step()
    time.sleep(int(sys.argv[1]) / 1000)
    open(f"step-{{dist.get_rank()}}", "a").write(f"{{step}}\\n")
"""


def steps_until_said(step_ms):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(SCRIPT)
        with jobs.started(folder, "run", "--ranks", 2, "--timeout", 120, "train.py", step_ms, forked=True) as process:
            said = jobs.read_until(process, "replica drift")
            reached = int((folder / "step-0").read_text().split()[-1])
            process.terminate()
            process.communicate(timeout=60)
    assert re.search(f"at step {FAULT_AT}:", said), said
    return reached - FAULT_AT


def main():
    worst = 0
    for step_ms in STEP_MS:
        steps = [steps_until_said(step_ms) for _ in range(3)]
        print(f"steps of {step_ms} ms: said after {min(steps)} to {max(steps)} steps (at most {MOST_STEPS})")
        worst = max(worst, *steps)
    return int(worst > MOST_STEPS)


if __name__ == "__main__":
    sys.exit(main())
