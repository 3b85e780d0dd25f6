"""Time and peak memory of `ranktrace diagnose` on logs of 1 GB: `python -m tests.benchmarks.big_log`."""

import json
import os
import subprocess
import sys
import tempfile
import time

from tests.support.paths import FIXTURES

MOST_SECONDS, MOST_MB = 20, 200
BYTES = 1 << 30
FAILURE = (FIXTURES / "logs" / "mismatched_ops.out").read_bytes()
# What fills the log before its failure.
FILLERS = {
    "training": b" 3: [rank3]:2024-09-03 01:02:03 INFO epoch 1 step 400: loss 0.800, lr 2.0e-05, 63181 tokens/s\n",
    "NCCL_DEBUG": b"n1:1535:1569 [1] NCCL INFO AllReduce: opCount 9 sendbuff 0x7f3f count 64 comm 0xc5a2 [nranks=8]\n",
    "one progress bar": "\repoch 0:  99%|█████████ | 2571/2576 [22:33<00:02,  1.90it/s]".encode(),
    "caught errors": b'Traceback (most recent call last):\n  File "a.py", line 3, in load\n    f()\nOSError: again\n',
    "the failure, repeated": FAILURE,
}


def measure(path):
    started = time.monotonic()
    command = [sys.executable, "-c", "from kit.cli import main; main()", "diagnose", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        verdict = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, verdict


def main():
    missed = False
    for name, filler in FILLERS.items():
        with tempfile.NamedTemporaryFile(suffix=".out") as file:
            chunk = filler * ((1 << 20) // len(filler))
            for _ in range(BYTES // len(chunk)):
                file.write(chunk)
            file.write(FAILURE)
            file.flush()
            seconds, cpu, megabytes, verdict = measure(file.name)
        is_right = verdict["findings"][0]["ranks"] == [5]
        print(
            f"{name}: {seconds:.1f} s ({cpu:.1f} s of CPU), {megabytes:.0f} MB, {'right' if is_right else 'WRONG'}",
            flush=True,
        )
        missed |= seconds > MOST_SECONDS or megabytes > MOST_MB or not is_right
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
