"""`dumps.py NAME` runs every kind of launch, then NAME, and saves each rank's Flight Recorder as pickle and JSON."""

import contextlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager, _get_default_store
from world import RANK, SIZE, exchange, join, ones


def gather_unevenly():
    dist.all_gather([ones(rank + 1) for rank in range(SIZE)], ones(RANK + 1))  # cite


def pass_around(receive_from=(RANK - 1) % SIZE):
    dist.batch_isend_irecv(exchange((RANK + 1) % SIZE, receive_from)[1])  # cite


def every_launch():
    gather_unevenly()
    dist.reduce_scatter(ones(RANK + 1), [ones(rank + 1) for rank in range(SIZE)])
    with _coalescing_manager():
        dist.all_reduce(ones(2))
        dist.all_reduce(ones(3))
    with _coalescing_manager(device=ones().device):
        dist.all_gather_into_tensor(ones(2 * SIZE), ones())
    with _coalescing_manager(device=ones().device):
        dist.broadcast(ones(2), 0)
        dist.broadcast(ones(3), 1)
    pass_around()
    if RANK < 2:
        (dist.recv if RANK else dist.send)(ones(), 1 - RANK)
    else:
        with contextlib.suppress(ValueError, RuntimeError):
            dist.all_gather_into_tensor(ones(1), ones())
    dist.all_to_all_single(ones(SIZE), ones(SIZE))
    dist.barrier()


def healthy():
    pass


def uneven_gather_against_all_reduce():
    gather_unevenly() if RANK == 2 else dist.all_reduce(ones())


def uneven_gather_without_one_rank():
    if RANK != 2:
        gather_unevenly()


def batch_without_one_rank():
    if RANK != 2:
        pass_around()


def batch_names_the_wrong_peer():
    pass_around(receive_from=abs(RANK - 1))


def dump():
    c10d = torch._C._distributed_c10d
    if type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__ == "ProcessGroupNCCL2":
        return c10d._dump_fr_trace(backend="nccl2"), c10d._dump_fr_trace_json(backend="nccl2")
    return c10d._dump_nccl_trace(), c10d._dump_nccl_trace_json()


def meet(name):
    """Through the store, since the streams may be stuck."""
    _get_default_store().set(f"{name} {RANK}", "")
    _get_default_store().wait([f"{name} {rank}" for rank in range(SIZE)])


if __name__ == "__main__":
    join()
    for _ in range(3):
        every_launch()
    torch.cuda.synchronize()
    globals()[sys.argv[1]]()
    meet("issued")
    time.sleep(2.5)  # The watchdog marks what has finished, and nccl2's looks once a second.
    for name, content in zip((f"pickle/rank_{RANK}", f"json/rank_{RANK}.json"), dump(), strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    with contextlib.suppress(dist.DistError):  # The store goes with rank 0.
        meet("dumped")
    os._exit(0)
