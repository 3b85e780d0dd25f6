"""`signals.py SECONDS STATUS`: a task, its worker and a child in a session of its own log the signals that they get.

After SIGTERM or SIGINT the task takes SECONDS to save a checkpoint, and exits with STATUS. It needs no torch.
"""

import os
import signal
import sys
import time
from pathlib import Path

name, ending = "task", []
task = os.environ.get("SLURM_PROCID", "0")


def log(line):
    with open("signals.log", "a") as file:
        file.write(f"{line}\n")


def note(number, _):
    log(f"{task} {name} {signal.Signals(number).name}")
    if number in (signal.SIGTERM, signal.SIGINT):
        ending.append(number)


for each in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
    signal.signal(each, note)
alive, held = os.pipe()
for child in ("worker", "detached"):
    if os.fork() == 0:
        name = child
        if child == "detached":
            os.setsid()
        os.close(held)
        Path(f"ready-{task}-{name}").touch()
        os.read(alive, 1)
        os._exit(0)

deadline = time.monotonic() + 120
while not ending and time.monotonic() < deadline:
    time.sleep(0.02)
time.sleep(float(sys.argv[1]))
log(f"{task} saved")
sys.exit(int(sys.argv[2]))
