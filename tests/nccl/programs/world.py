"""What the plain NCCL programs share. Each is run as `FILE.py NAME`, and a diagnosis must cite a line marked `cite`."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def join(backend="nccl", **options):
    """Returns once the communicator exists, so that no later call blocks the host to make it."""
    torch.cuda.set_device(RANK)
    dist.init_process_group(backend, **options)
    connect(None)


def connect(group):
    dist.all_reduce(ones(), group=group)
    torch.cuda.synchronize()
    return group


def ones(count=2):
    return torch.ones(count, device="cuda")


def be_late(rank):
    """Long enough for the watcher to look at the other ranks' waits several times."""
    if rank == RANK:
        time.sleep(1.5)


def model():
    torch.manual_seed(0)
    return DistributedDataParallel(torch.nn.Linear(2, 1).cuda())


def exchange(send_to, receive_from):
    received = ones()
    batch = [dist.P2POp(dist.isend, ones() * RANK, send_to), dist.P2POp(dist.irecv, received, receive_from)]
    return received, batch
