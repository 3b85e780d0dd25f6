"""Plain PyTorch programs, healthy and faulty: `plain.py NAME RANKS`. A diagnosis must cite a line marked `cite`.

The ranks are forked, so that torch is imported once.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from imports import never_collected

with never_collected():
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader


def model():
    torch.manual_seed(0)
    return DistributedDataParallel(torch.nn.Linear(2, 1))


def every_op(rank, world):
    def ones(count=2):
        return torch.ones(count)

    dist.all_reduce(torch.ones(2, 3), dist.ReduceOp.MAX)
    dist.broadcast(ones(), src=1)
    dist.all_gather([ones() for _ in range(world)], ones())
    dist.reduce(ones(), dst=0)
    dist.gather(ones(), [ones() for _ in range(world)] if rank == 0 else None)
    dist.scatter(ones(), [ones() for _ in range(world)] if rank == 0 else None)
    dist.all_to_all_single(ones(2 * rank + 2), ones(3), [rank + 1] * 2, [1, 2])
    dist.monitored_barrier()
    with torch.inference_mode():
        dist.barrier()
    dist.send(ones(), 1) if rank == 0 else dist.recv(ones(), 0)
    net = model()
    net(torch.ones(1, 2)).sum().backward()


def legal_oddities(rank, world):
    """Each part looks like a fault for a while."""
    spare, total = dist.new_group(), torch.ones(1)
    if rank == 0:  # Async collectives on two groups, in opposite orders, left open for a while.
        works = [dist.all_reduce(torch.ones(1), async_op=True)]
        time.sleep(1)
        works.append(dist.all_reduce(torch.ones(1), group=spare, async_op=True))
    else:
        works = [dist.all_reduce(torch.ones(1), group=spare, async_op=True)]
        time.sleep(1)
        works.append(dist.all_reduce(torch.ones(1), async_op=True))
    for work in works:
        work.wait()

    def late():
        time.sleep(1.5)
        dist.barrier(spare)

    if rank == 0:  # A cycle that another thread breaks.
        thread = threading.Thread(target=late)
        thread.start()
        dist.all_reduce(total)
        thread.join()
    else:
        dist.barrier(spare)
        dist.all_reduce(total)

    if rank == 0:  # One that a pool breaks, from inside a library.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(time.sleep, 1.5)
            pool.submit(dist.barrier, spare)
            dist.all_reduce(total)
    else:
        dist.barrier(spare)
        dist.all_reduce(total)

    brief = dist.new_group(timeout=timedelta(seconds=1.5))
    if rank == 0:  # A cycle that a timeout breaks.
        try:
            dist.all_reduce(torch.ones(1), group=brief)
        except RuntimeError:
            print("nobody came")
    dist.all_reduce(total)

    if rank == 0:  # A call that torch rejects takes no position.
        try:
            dist.broadcast(torch.ones(1).to_sparse(), 0)
        except (RuntimeError, ValueError, NotImplementedError):
            print("rejected")
    dist.recv(total) if rank else dist.send(total, 1)
    net = model()
    with net.join():
        for _ in range(2 + rank):
            net(torch.ones(1, 2)).sum().backward()
    dist.all_reduce(torch.ones(6) if rank else torch.ones(2, 3))

    def eight_bytes(times=1):  # Ops that only copy take any dtype.
        return torch.ones(8 * times, dtype=torch.uint8) if rank else torch.ones(2 * times)

    dist.broadcast(eight_bytes(), 0)
    dist.all_gather([eight_bytes(), eight_bytes()], eight_bytes())
    dist.gather(eight_bytes(), None if rank else [eight_bytes(), eight_bytes()])
    dist.scatter(eight_bytes(), None if rank else [eight_bytes(), eight_bytes()])
    dist.all_to_all_single(eight_bytes(2), eight_bytes(2))


def extra_barrier_hidden_by_others(rank, world):
    if rank == 0:
        dist.barrier()
    else:
        dist.barrier()
    dist.all_reduce(torch.ones(1))
    if rank == 2:
        dist.barrier()  # cite
    for _ in range(5):
        dist.barrier()
    dist.all_reduce(torch.ones(1))


def skipped_backward(rank, world):
    net = model()
    for step in range(1, 7):
        loss = net(torch.ones(1, 2)).sum()
        if rank == 1 and step == 3:
            continue
        loss.backward()  # cite
    dist.barrier()


def uneven_batches(rank, world):
    net = model()
    for _ in range(3 - rank):
        net(torch.ones(1, 2)).sum().backward()  # cite
    dist.barrier()


def uneven_batches_in_epochs(rank, world):
    net = model()
    for _ in range(2):
        for step in range(4):
            if (rank, step) == (1, 1):
                continue
            net(torch.ones(1, 2)).sum().backward()  # cite
        dist.barrier()


def barrier_after_each_epoch_on_one_rank(rank, world):
    net = model()
    for _ in range(2):
        for _ in range(4):
            net(torch.ones(1, 2)).sum().backward()
        if rank == 0:
            dist.barrier()  # cite


def groups_in_opposite_orders(rank, world):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if rank < 2:
        for group in groups[:: 1 - 2 * rank]:
            dist.all_reduce(torch.ones(1), group=group)  # cite
    dist.barrier()


def ring_of_sends(rank, world):
    dist.send(torch.ones(1), (rank + 1) % world)  # cite
    dist.recv(torch.ones(1), (rank - 1) % world)


def leaves_early(rank, world):
    dist.barrier()
    if rank == 1:
        sys.exit(0)  # cite
    dist.all_reduce(torch.ones(1))


def different_roots(rank, world):
    dist.broadcast(torch.ones(1), src=rank)  # cite


def different_sizes(rank, world):
    dist.all_reduce(torch.ones(4 + 400 * rank))  # cite


def different_reductions(rank, world):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)  # cite


def swallows_an_error(rank, world):
    try:
        if rank == 1:
            raise ValueError("bad batch")  # cite
        dist.all_reduce(torch.ones(1))
    finally:
        dist.barrier()


def raises(rank, world):
    net = model()
    for step in range(3):
        if rank == 1 and step == 2:
            raise KeyError("label")  # cite
        net(torch.ones(1, 2)).sum().backward()


def raises_and_cleans_up_slowly(rank, world):
    net = model()
    try:
        assert rank != 1, "bad shard"  # cite
        net(torch.ones(1, 2)).sum().backward()
    finally:
        dist.destroy_process_group()
        time.sleep(1)


def sends_too_much(rank, world):
    dist.send(torch.ones(8), 1) if rank == 0 else dist.recv(torch.ones(4), 0)  # cite
    dist.barrier()


def sends_too_much_before_anyone_waits(rank, world):
    pending = dist.isend(torch.ones(8), 1) if rank == 0 else dist.irecv(torch.ones(4), 0)  # cite
    time.sleep(100)
    pending.wait()


def is_cleaned_up_while_silent(rank, world):
    """Rank 0's last sign of life is older than rank 1's abort, which it did not cause by dying."""
    if rank == 0:
        pending = dist.isend(torch.ones(8), 1)  # cite
        ctypes.PyDLL(None).sleep(100)
        pending.wait()
    time.sleep(0.5)
    dist.recv(torch.ones(4), 0)


def outlasts_the_timeout(rank, world, on_sigterm=signal.SIG_DFL):
    """The last rank is only slow. Spawn ends it once the others have given up."""
    group = dist.new_group(timeout=timedelta(seconds=4))
    signal.signal(signal.SIGTERM, on_sigterm)
    if rank == world - 1:
        time.sleep(100)  # cite
    try:
        dist.all_reduce(torch.ones(1), group=group)
    finally:
        dist.barrier(group)


def outlasts_the_timeout_and_handles_sigterm(rank, world):
    outlasts_the_timeout(rank, world, lambda *_: sys.exit(143))


def skips_a_send(rank, world):
    for step in range(4):
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        elif step != 1:
            dist.send(torch.ones(1), 1)  # cite
    dist.barrier()


def segfaults(rank, world):
    dist.barrier()
    if rank == 1:
        ctypes.string_at(0)  # cite
    dist.barrier()


def is_killed(rank, world, number=signal.SIGKILL):
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), number)
    dist.barrier()


def is_preempted(rank, world):
    is_killed(rank, world, signal.SIGTERM)


class StuckRows:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        threading.Event().wait()  # cite


class BrokenRows(StuckRows):
    def __getitem__(self, index):
        raise OSError("bad file")  # cite


def worker_raises(rank, world):
    if rank == 1:
        list(DataLoader(BrokenRows(), num_workers=1))
    dist.barrier()


def stuck_worker(rank, world):
    dist.barrier()
    dist.barrier()
    if rank == 1:
        list(DataLoader(StuckRows(), num_workers=1))
    dist.barrier()


def holds_the_interpreter_lock(rank, world):
    dist.barrier()
    if rank == 1:
        ctypes.PyDLL(None).system(b"exec sleep 100")  # cite
    dist.barrier()


def slow_rank(rank, world):
    dist.barrier()
    if rank == 1:
        while not os.path.exists("go"):
            time.sleep(0.05)
    dist.barrier()


def runs_for_ever(rank, world):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.setsid()
    dist.barrier()
    print("ready", flush=True)
    while True:
        dist.barrier()
        time.sleep(0.01)


def many_collectives(rank, world):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    for step in range(2500):
        dist.all_reduce(torch.ones(1))
        if step % 100 == 0:
            time.sleep(0.1)
    dist.barrier() if rank else dist.all_reduce(torch.ones(1))


def fills_the_disk(rank, world, on_ranks=(0, 1)):
    import resource

    if rank in on_ranks:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))
    total = torch.ones(1)
    for _ in range(1500):
        dist.all_reduce(total, dist.ReduceOp.MAX)
    print("finished", total.item())


def raises_after_a_peers_trace_has_stopped(rank, world):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The peer dies of its lost connection, not of spawn's clean-up.
    fills_the_disk(rank, world, on_ranks=[0])
    raises(rank, world)


def raises_after_every_trace_has_stopped(rank, world):
    fills_the_disk(rank, world)
    raises(rank, world)


class Squared(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows) ** 2


def sharded_and_compiled(rank, world):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    sharded = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (world,)))
    sharded(torch.ones(1, 4)).sum().backward()

    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(DistributedDataParallel(Squared(2, 1)), backend=count_graphs)
    for _ in range(4):
        compiled(torch.ones(1, 2)).sum().backward()
    print("graphs", len(graphs))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(tensor):
        return functional.all_reduce(tensor, "sum", dist.group.WORLD) + 1

    total(torch.ones(3))
    if rank == 0:
        total(torch.ones(3))  # cite
    dist.barrier()


def written_for_gpus(rank, world):
    torch.cuda.set_device(rank)
    group = dist.new_group(backend="nccl")
    net = DistributedDataParallel(torch.nn.Linear(2, 1).to(rank), device_ids=[rank])
    net(torch.ones(1, 2, device=f"cuda:{rank}").cuda()).sum().backward()
    dist.barrier(group)


def main(rank, name, world, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    globals()[name](rank, world)
    dist.destroy_process_group()


if __name__ == "__main__":
    name, world = sys.argv[1], int(sys.argv[2])
    store = os.path.abspath(f"store-{os.getpid()}")
    torch.multiprocessing.start_processes(main, (name, world, store), world, start_method="fork")
