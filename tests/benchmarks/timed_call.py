"""One rank that makes a burst of all-reduces on request, and prints what each cost the calling thread."""

import sys
import time

import torch
import torch.distributed as dist

DEPTH = 30


def burst(calls, frames):
    if frames > 1:
        return burst(calls, frames - 1)
    tensor, began = torch.ones(1), time.thread_time_ns()
    for _ in range(calls):
        dist.all_reduce(tensor)
    return (time.thread_time_ns() - began) / calls / 1000


def add_empty_kernel():
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = torch.ops.c10d.allreduce_.default.redispatch
    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", lambda keys, *args: redispatch(keys & below, *args), "BackendSelect", with_keyset=True)
    return library


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    library = add_empty_kernel() if "empty-kernel" in sys.argv else None
    for line in sys.stdin:
        print("microseconds", burst(int(line), DEPTH - 3), flush=True)  # This module and two of torch's are the rest.
    dist.destroy_process_group()
