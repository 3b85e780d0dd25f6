"""NCCL programs that never end. In most, the host is past the collective that holds it up."""

import ctypes
import sys
import threading

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager
from world import RANK, SIZE, connect, exchange, join, model, ones


def mismatch():
    total = ones()
    if RANK == 2:
        dist.broadcast(total, 0)  # cite
    else:
        dist.all_reduce(total)
    return total


def in_item():
    mismatch().sum().item()


def in_a_copy_to_the_host():
    mismatch().cpu()


def in_synchronize():
    mismatch()
    torch.cuda.synchronize()


def in_an_event():
    mismatch()
    torch.cuda.current_stream().record_event().synchronize()


def in_a_full_launch_queue():
    total = mismatch()
    while True:
        total += 1


def in_a_launch_that_holds_the_interpreter_lock():
    mismatch()
    runtime = ctypes.PyDLL(None)  # As in Inductor's launcher, its calls keep the lock.
    while True:
        runtime.cudaLaunchHostFunc(None, runtime.getpid, None)


def async_in_opposite_orders(collective):
    """Healthy, unless the host waits inside the call."""
    groups = [connect(dist.new_group()) for _ in range(2)]
    for work in [collective(group) for group in (reversed(groups) if RANK else groups)]:
        work.wait()
    torch.cuda.synchronize()


def first_use_of_an_algorithm():
    async_in_opposite_orders(lambda group: dist.broadcast(ones(), 0, group, async_op=True))  # cite


def launches_block():
    async_in_opposite_orders(lambda group: dist.all_reduce(ones(), group=group, async_op=True))  # cite


def first_use_of_a_peer():
    host_group = dist.new_group(backend="gloo")
    if RANK == 1:
        dist.barrier(host_group)  # cite
    works = dist.batch_isend_irecv(exchange(1 - RANK, 1 - RANK)[1])  # cite
    if RANK == 0:
        dist.barrier(host_group)
    works[0].wait()


def connects_to_a_stuck_rank():
    if RANK == 1:
        threading.Event().wait()  # cite
    dist.broadcast(ones(), 0, async_op=True)


def one_more_batch():
    net = model()
    for _ in range(3 if RANK else 4):
        loss = net(ones()).sum()  # cite
        loss.backward()  # cite
        loss.item()
    dist.all_reduce(rows := ones(1))
    rows.item()


def gradients_wait_for_a_stuck_rank():
    net, lock = model(), threading.Lock()
    for step in range(6):
        if RANK == 1 and step >= 2:
            lock.acquire()  # cite
        net(ones()).sum().backward()
        torch.cuda.synchronize()


def last_collective_then_destroy():
    if RANK == 0:
        dist.all_reduce(ones())  # cite
    dist.destroy_process_group()


def last_collective_then_exit():
    if RANK == 0:
        dist.all_reduce(total := ones())  # cite
        total.sum().item()


def two_groups_on_one_stream():
    groups, total = [connect(dist.new_group()) for _ in range(2)], ones()
    for group in reversed(groups) if RANK else groups:
        dist.all_reduce(total, group=group)  # cite
    total.sum().item()


def async_work_awaited_too_soon():
    groups, total = [connect(dist.new_group()) for _ in range(2)], ones()
    for group in reversed(groups) if RANK else groups:
        dist.all_reduce(total, group=group, async_op=True).wait()  # cite
    total.sum().item()


def item_between_nccl_and_gloo():
    host_group, total = dist.new_group(backend="gloo"), ones()
    if RANK == 1:
        dist.barrier(host_group)  # cite
    dist.all_reduce(total)
    total.sum().item()
    if RANK == 0:
        dist.barrier(host_group)


def batch_names_the_wrong_peer():
    received, batch = exchange((RANK + 1) % SIZE, abs(RANK - 1))
    for work in dist.batch_isend_irecv(batch):  # cite
        work.wait()  # cite
    received.sum().item()


def coalesced_on_one_rank_only():
    first, second = ones(2), ones(3)
    if RANK == 0:
        with _coalescing_manager():  # cite
            dist.all_reduce(first)  # cite
            dist.all_reduce(second)  # cite
    else:
        dist.broadcast(first, 0)  # cite
    first.sum().item()


if __name__ == "__main__":
    join(**{"device_id": torch.device("cuda", RANK)} if "first_use" in sys.argv[1] else {})
    globals()[sys.argv[1]]()
    if dist.is_initialized() and sys.argv[1] != "last_collective_then_exit":
        dist.destroy_process_group()
