"""Passes objects to torch.distributed that notice being used, and prints each use that came from the probe."""

import functools
import os
import sys
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.overrides import TorchFunctionMode


def notice(what):
    frame = sys._getframe(2)
    if f"{os.sep}probe{os.sep}" in frame.f_code.co_filename:
        print("the probe ran", what, "in", frame.f_code.co_name)


class Handled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        notice(function)
        return super().__torch_function__(function, types, args, kwargs)

    @property
    def shape(self):
        notice("shape")
        return self.size()


class Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        notice(function)
        return function(*args, **(kwargs or {}))


class Timeout(timedelta):
    def total_seconds(self):
        notice("total_seconds")
        return super().total_seconds()


class Hook:
    def __init__(self):
        functools.update_wrapper(self, allreduce_hook)

    def __call__(self, state, bucket):
        return allreduce_hook(state, bucket)

    def __getattr__(self, name):
        notice(name)
        raise AttributeError(name)


def main(rank):
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", Timeout(hours=1), 2, rank)
    # The group's own methods, unlike torch.distributed's functions, leave the handlers on.
    group, handled = dist.group.WORLD, torch.ones(4).as_subclass(Handled)
    group.allreduce([handled]).wait(Timeout(hours=1))
    group.alltoall_base(handled.clone(), handled, [], []).wait()
    with Mode():
        group.allreduce([torch.ones(6)]).wait()
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    net.register_comm_hook(None, Hook())
    net(torch.ones(2)).sum().backward()

    if rank == 0:
        unanswered = torch.ones(1)
        reference, deadline = weakref.ref(unanswered), time.monotonic() + 20
        dist.irecv(unanswered, 1, tag=7)
        del unanswered
        while reference() is not None and time.monotonic() < deadline:
            time.sleep(0.02)
        print("freed", reference() is None)
    dist.barrier()


torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
