"""Hangs three ranks until Gloo's timeout, and saves real Flight Recorder dumps from during and after the hang."""

import contextlib
import os
import threading
from datetime import timedelta
from pathlib import Path

os.environ["TORCH_FR_BUFFER_SIZE"] = "50"

import torch
import torch.distributed as dist

RANKS = 3


def dump(stage, rank):
    c10d = torch._C._distributed_c10d
    for form, name, content in (
        ("pickle", f"nccl_trace_rank_{rank}", c10d._dump_fr_trace()),
        ("json", f"trace_{rank}.json", c10d._dump_fr_trace_json()),
    ):
        Path(stage, form).mkdir(parents=True, exist_ok=True)
        Path(stage, form, name).write_bytes(content)


def main(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", RANKS), rank=rank, world_size=RANKS)
    pair = dist.new_group([0, 1])
    for _ in range(80):
        dist.all_reduce(torch.ones(2))
        if rank < 2:
            dist.broadcast(torch.ones(3), 0, group=pair)
    dist.barrier()
    dump("healthy", rank)
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=3))
    threading.Timer(1.5, dump, ("during", rank)).start()
    with contextlib.suppress(RuntimeError):
        if rank == 2:
            dist.barrier()  # cite
        dist.barrier()
        dist.all_reduce(torch.ones(2))
    dump("after", rank)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
