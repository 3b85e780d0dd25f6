"""As timed_job.py, but a plain loop under FSDP2, with three collectives for each layer in a step."""

import os
import socket
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH = int(os.environ["TIMED_LAYERS"]), int(os.environ["TIMED_WIDTH"])

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

line = socket.socket(socket.AF_UNIX)
line.connect(os.environ["TIMED_SOCKET"])
line.sendall(b"0\n")
for order in line.makefile():
    began = time.perf_counter()
    for _ in range(int(order.split()[0])):
        optimizer.zero_grad()
        model(torch.randn(4, WIDTH)).square().mean().backward()
        optimizer.step()
    line.sendall(f"{time.perf_counter() - began}\n".encode())
os._exit(0)
