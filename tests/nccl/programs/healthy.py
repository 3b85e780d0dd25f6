"""NCCL programs that look like hangs and are not. Each gives a number that shows that it did its work."""

import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager
from world import RANK, SIZE, be_late, connect, exchange, join, model, ones


def ring_in_one_batch():
    join()
    be_late(1)
    received, batch = exchange((RANK + 1) % SIZE, (RANK - 1) % SIZE)
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received.sum()


def one_batch_against_two():
    join()
    received, (send, receive) = exchange(1 - RANK, 1 - RANK)
    for batch in [[send, receive]] if RANK == 0 else [[send], [receive]]:
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        be_late(1)
    return received.sum()


def coalesced_collectives():
    join()
    first, second, gathered = ones(2), ones(3), ones(2 * SIZE)
    be_late(1)
    with _coalescing_manager():
        dist.all_reduce(first)
        dist.all_reduce(second)
    with _coalescing_manager(device=first.device, async_ops=True) as launch:
        dist.broadcast(first, 0)
        dist.broadcast(second, 1)
    launch.wait()
    with _coalescing_manager(device=first.device):
        dist.all_gather_into_tensor(gathered, first)
    return gathered.sum() + second.sum()


def uneven_gather():
    join()
    parts = [ones(rank + 1) for rank in range(SIZE)]
    be_late(1)
    dist.all_gather(parts, ones(RANK + 1) * 2)
    return torch.cat(parts).sum()


def two_groups_async_in_either_order():
    join()
    jobs = [(ones(count), connect(dist.new_group())) for count in (2, 3)]
    be_late(2)
    order = reversed(jobs) if RANK else jobs
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in order]:
        work.wait()
    return sum(tensor.sum() for tensor, _ in jobs)


def two_streams_in_either_order():
    join()
    jobs = [(ones(count), connect(dist.new_group()), torch.cuda.Stream()) for count in (2, 3)]
    be_late(2)
    for tensor, group, stream in reversed(jobs) if RANK else jobs:
        with torch.cuda.stream(stream):
            dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    return sum(tensor.sum() for tensor, _, _ in jobs)


def nccl_and_gloo_in_either_order():
    join()
    jobs = [(ones(), None), (torch.ones(1), dist.new_group(backend="gloo"))]
    be_late(2)
    for tensor, group in reversed(jobs) if RANK else jobs:
        dist.all_reduce(tensor, group=group)
    return sum(tensor.sum().item() for tensor, _ in jobs)


def one_group_with_two_backends():
    join("cpu:gloo,cuda:nccl")
    tensors = [ones(), torch.ones(1)]
    for tensor in reversed(tensors) if RANK else tensors:
        dist.all_reduce(tensor)
        be_late(1)
    return sum(tensor.sum().item() for tensor in tensors)


def refused_and_retried():
    join()
    gathered = ones(2 * SIZE - RANK)
    try:
        dist.all_gather_into_tensor(gathered, ones())
    except (ValueError, RuntimeError):
        be_late(1)
        dist.all_gather_into_tensor(gathered := ones(2 * SIZE), ones())
    dist.all_reduce(gathered)
    return gathered.sum()


def work_after_destroy():
    join()
    be_late(1)
    dist.all_reduce(total := ones())
    dist.destroy_process_group()
    be_late(0)
    return total.sum()


def a_thread_issues_the_missing_collective():
    join()
    total = ones()

    def reduce():
        torch.cuda.set_device(RANK)
        be_late(1)
        dist.all_reduce(total)

    thread = threading.Thread(target=reduce)
    thread.start()
    thread.join()
    return total.sum()


def pairs_split_from_the_world():
    join(device_id=torch.device("cuda", RANK))
    pair, total = dist.split_group(split_ranks=[[0, 1], [2, 3]]), ones()
    be_late(3)
    for _ in range(1 + RANK // 2):
        dist.all_reduce(total, group=pair)
    dist.all_reduce(total)
    return total.sum()


def host_far_ahead_of_a_late_rank():
    join()
    net = model()
    for step in range(8):
        if step == 3:
            be_late(1)
        net(ones()).sum().backward()
    return net.module.bias.grad.sum()


def connects_to_a_very_late_rank():
    """For longer than a call into NCCL may take. Rank 2 meanwhile waits for both, on another backend."""
    join(device_id=torch.device("cuda", RANK))
    host_group, total = dist.new_group(backend="gloo"), ones() * RANK
    if RANK == 1:
        time.sleep(7)
    if RANK < 2:
        total, batch = exchange(1 - RANK, 1 - RANK)
        dist.batch_isend_irecv(batch)[0].wait()
    dist.barrier(host_group)
    dist.broadcast(total, 0)
    return total.sum()


def broadcast_into_bytes():
    join()
    weights = torch.zeros(8, dtype=torch.uint8, device="cuda") if RANK == 1 else ones()
    be_late(2)
    dist.broadcast(weights, 0)
    dist.all_reduce(total := weights.view(torch.float32))
    return total.sum()


def sharded_training():
    from torch.distributed.fsdp import fully_shard

    join()
    net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2)).cuda()
    for module in (*net, net):
        fully_shard(module)
    for step in range(3):
        be_late(step)
        net(ones()).sum().backward()
    return net[1].bias.grad.full_tensor().sum()


if __name__ == "__main__":
    print(f"result {float(globals()[sys.argv[1]]()):g}")
    if dist.is_initialized():
        dist.destroy_process_group()
