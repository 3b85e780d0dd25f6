"""NCCL programs whose records are checked one by one: `probed.py NAME`."""

import sys
import time
import weakref

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from world import RANK, SIZE, exchange, join, model, ones


def kinds_of_wait():
    join("cpu:gloo,cuda:nccl")
    dist.all_reduce(torch.ones(1))
    with torch.cuda.stream(torch.cuda.Stream()):
        work = dist.broadcast(ones(), 0, async_op=True)
    work.wait()
    dist.all_reduce(ones(3), async_op=True)
    for work in dist.batch_isend_irecv(exchange(1 - RANK, 1 - RANK)[1]):
        work.wait()
    dist.barrier(device_ids=[RANK])


def coalesced_against_one_by_one():
    join()
    tensors = [ones(2), ones(3)]
    if RANK == 0:
        with dist.distributed_c10d._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)
    else:
        for tensor in tensors:
            dist.all_reduce(tensor)


def gathers_into_a_tensor():
    join()
    dist.gather_single(ones(), ones(2 * SIZE) if RANK == 0 else None, dst=0)


def leaves_no_mark():
    join()
    renames = []
    sys.addaudithook(lambda event, _: renames.append(event) if event == "os.rename" else None)
    references = []
    for step in range(3):
        time.sleep(0.4 * RANK)
        first, second = ones(), ones()
        dist.all_reduce(first)
        dist.all_reduce(second, async_op=True).wait()
        queued = torch.cuda.current_stream().record_event()
        print("host ran ahead", not queued.query())
        torch.cuda.synchronize()
        references += [weakref.ref(first), weakref.ref(second)]
        if step == 0:
            renames.clear()
    del first, second
    print("held", sum(each() is not None for each in references), "files written", len(renames))
    print("contexts", [index for index in range(SIZE) if torch._C._cuda_hasPrimaryContext(index)])


def crosses_gloo(wait):
    """Rank 0 waits for the device before a Gloo barrier, and rank 1 for that barrier before it feeds the device."""
    host_group = dist.new_group(backend="gloo")
    if RANK == 1:
        dist.barrier(host_group)
    wait()
    dist.barrier(host_group)


def reduced():
    dist.all_reduce(total := ones(1))
    return total


def in_a_truth_test():
    join()
    crosses_gloo(lambda: 1 if reduced() > 0 else 0)


def in_a_streams_synchronize():
    join()
    crosses_gloo(lambda: (reduced(), torch.cuda.current_stream().synchronize()))


def in_a_functional_collective():
    join()
    functional = torch.ops._c10d_functional
    crosses_gloo(lambda: float(functional.wait_tensor(functional.all_reduce(ones(1), "sum", "0"))))


def behind_gradients(hook=None):
    join()
    net = model()
    if hook:
        net.register_comm_hook(None, hook)
    crosses_gloo(lambda: (net(ones()).sum().backward(), net.module.bias.grad.tolist()))


def behind_a_hooks_gradients():
    behind_gradients(allreduce_hook)


def behind_buffers():
    join()
    layer = torch.nn.Linear(2, 1).cuda()
    layer.register_buffer("scale", ones())
    net = torch.nn.parallel.DistributedDataParallel(layer)
    crosses_gloo(lambda: net(ones()).item())


def busy_reading_host_tensors():
    """Its samples all fall in item(), but the main thread is moving, and will get to the barrier."""
    join()
    host_group, value, until = dist.new_group(backend="gloo"), torch.ones(1), time.monotonic() + 1.5
    if RANK == 0:
        reduced()
        while time.monotonic() < until:
            value.item()
    dist.barrier(host_group)
    if RANK == 1:
        reduced()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
