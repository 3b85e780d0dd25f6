"""NCCL programs in which one rank's fault brings the others down. The last rank is always the cause."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from world import RANK, SIZE, join, model, ones

AT_FAULT = RANK == SIZE - 1


def never_comes():
    join()
    net = model()
    for step in range(6):
        if step == 2:
            dist.barrier()
            dist.group.WORLD.set_timeout(timedelta(seconds=3))
        if AT_FAULT and step == 3:
            time.sleep(300)  # cite
        loss = net(ones()).sum()
        loss.backward()
        loss.item()


def bad_argument():
    join()
    gathered = ones(2 if AT_FAULT else 2 * SIZE)
    dist.all_gather_into_tensor(gathered, ones())  # cite
    gathered.sum().item()


def device_assert():
    join()
    table = torch.nn.Embedding(4, 2).cuda()
    rows = table(torch.tensor([9 if AT_FAULT else 0], device="cuda")).detach()
    dist.all_reduce(rows)  # cite
    rows.sum().item()  # cite


def device_assert_that_the_watchdog_finds():
    join()
    table, token, total = torch.nn.Embedding(4, 2).cuda(), torch.tensor([9 if AT_FAULT else 0], device="cuda"), ones()
    if not AT_FAULT:
        time.sleep(1)  # The host at fault has by then queued all its work, and asks the device for nothing more.
    dist.all_reduce(total)
    table(token)
    dist.all_reduce(total)
    if AT_FAULT:
        time.sleep(300)
    total.sum().item()


def no_room_for_nccls_buffers():
    join()
    if AT_FAULT:
        os.environ["STANDIN_GPU_SYSTEM_ERROR"] = "Error while creating shared memory segment /dev/shm/nccl-1"
    dist.broadcast(total := ones(), 0)  # cite
    total.sum().item()


def killed():
    join()
    if AT_FAULT:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(total := ones())
    total.sum().item()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
