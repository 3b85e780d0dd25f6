"""Fit a regressor with plain DDP on an archive whose oldest files are slow to read. Start it with torchrun."""

from __future__ import annotations

import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, Subset

ROWS_A_RANK = 64


class Archive(Dataset):
    def __init__(self, rows: int) -> None:
        self.x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        is_old = row >= len(self) - ROWS_A_RANK
        time.sleep(0.03 if is_old else 0.003)  # stands in for cold and warm storage
        return self.x[row], self.x[row].sum(0, keepdim=True)


def train(device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    archive = Archive(ROWS_A_RANK * ranks)
    own_rows = range(rank * ROWS_A_RANK, (rank + 1) * ROWS_A_RANK)
    loader = DataLoader(Subset(archive, own_rows), batch_size=4)
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    began = time.monotonic()
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()
    print("RECORD " + json.dumps({"seconds": time.monotonic() - began, "rows": list(own_rows)}), flush=True)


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
