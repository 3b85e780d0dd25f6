"""How long `ranktrace attach` takes for 8 hung ranks of torchrun's: `python -m tests.benchmarks.attach`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from kit.processes import kill_all
from tests.support import jobs

TARGET_S, RANKS = 10.0, 8
SCRIPT = """
import ctypes, pathlib, time
import torch, torch.distributed as dist

ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # Where Yama lets only ancestors read a process.
dist.init_process_group("gloo")
pathlib.Path(f"{dist.get_rank()}.ready").touch()
if dist.get_rank() == 5:
    time.sleep(600)
dist.all_reduce(torch.ones(1))
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        where = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        command = [sys.executable, "-m", "torch.distributed.run", *where, "train.py"]
        with subprocess.Popen(command, cwd=folder, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}) as torchrun:
            try:
                jobs.wait_until(lambda: len(list(Path(folder).glob("*.ready"))) == RANKS, "the ranks have met", 150)
                began = time.monotonic()
                attach = [*jobs.RANKTRACE, "attach", str(torchrun.pid)]
                said = subprocess.run(attach, cwd=folder, stdout=subprocess.PIPE, text=True, timeout=60).stdout
                seconds = time.monotonic() - began
            finally:
                kill_all([psutil.Process(torchrun.pid)])
    print(f"{said}\n{RANKS} ranks: {seconds:.1f} s (at most {TARGET_S:g})")
    return int(seconds > TARGET_S or "while rank 5 is outside any collective" not in said)


if __name__ == "__main__":
    sys.exit(main())
