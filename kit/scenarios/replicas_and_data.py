"""Fit a small regressor with plain DDP, and halve the learning rate after each epoch. Start it with torchrun."""

from __future__ import annotations

import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, ROWS_A_RANK = 3, 32


def train(device: torch.device) -> None:
    torch.manual_seed(0)
    x = torch.randn(ROWS_A_RANK * dist.get_world_size(), 4)
    data = TensorDataset(torch.arange(len(x)), x, x.sum(1, keepdim=True))
    loader = DataLoader(data, batch_size=8, shuffle=True)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    seen: list[list[int]] = [[] for _ in range(EPOCHS)]
    for epoch in range(EPOCHS):
        for rows, inputs, targets in loader:
            seen[epoch] += rows.tolist()
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
            scheduler.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    print("RECORD " + json.dumps({"weights": weights, "rows": seen}), flush=True)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
