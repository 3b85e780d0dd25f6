"""A sweep: each trial has a world of its own. An early trial's replicas drift, and the last trial hangs."""

import gc
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, TRIALS, DRIFTING = int(os.environ["RANK"]), int(sys.argv[1]), 2


def join(trial):
    dist.init_process_group("gloo", store=dist.FileStore(f"store-{trial}", 2), rank=RANK, world_size=2)


def train(drifts):
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + RANK * drifts)
    for _ in range(6 if drifts else 2):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).square().mean().backward()
        optimizer.step()


def held():
    with open("/proc/self/maps") as maps:
        return len(os.listdir("/proc/self/fd")), sum(".calls" in line or ".weights" in line for line in maps)


gc.disable()  # The probe must not need a collection to let go of anything.
torch.manual_seed(RANK)
for trial in range(TRIALS):
    join(trial)
    train(drifts=trial == DRIFTING)
    group = dist.new_group([0, 1])
    dist.barrier(group)
    dist.destroy_process_group(group)
    del group
    dist.destroy_process_group()
    print("held", *held())

join(TRIALS)
if RANK == 0:
    dist.all_reduce(torch.ones(1))
else:
    dist.barrier()
