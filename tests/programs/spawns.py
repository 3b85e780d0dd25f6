"""A job that starts its own ranks, and fails where no rank's trace can show it: spawns.py METHOD FAULT."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def wait_for_rank_0():
    while not (Path("store").exists() and b"cpu/" in Path("store").read_bytes()):  # Gloo's address
        time.sleep(0.02)


def work(rank, fault):
    if rank == 1 and fault.endswith("before joining"):
        wait_for_rank_0()
        if fault.startswith("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("no shard")
    dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    if fault == "parent meanwhile":
        Path(f"ready{rank}").touch()
        time.sleep(600)
    if rank == 1 and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    method, fault = sys.argv[1:]
    joins = fault != "parent meanwhile"
    mp.start_processes(work, (fault,), 2, join=joins, daemon=not joins, start_method=method)
    while not (joins or len(list(Path().glob("ready?"))) == 2):
        time.sleep(0.02)
    raise KeyError("no checkpoint")
