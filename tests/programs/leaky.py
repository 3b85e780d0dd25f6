"""Spills every secret that it is given: `leaky.py --wandb-key KEY URL logger.api_key=KEY`, and SERVICE_TOKEN."""

import argparse
import os
from urllib.parse import urlsplit

from imports import never_collected

with never_collected():
    import torch
    import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--wandb-key")
parser.add_argument("database")
parser.add_argument("override")
args = parser.parse_args()
print(args)
print(f"AUC=0.93 NCCL_DEBUG=INFO\n{os.environ['PRINTED']}")
secrets = [args.wandb_key, urlsplit(args.database).password, args.override.partition("=")[2]]
secrets += [os.environ["SERVICE_TOKEN"], os.environ["PRINTED"].split()[-1]]
print(*secrets)

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    # The export has only the error's type, and a headline only the start of its message.
    raise type(f"Refused {args.wandb_key}", (Exception,), {})(" or ".join(secrets * 3))
dist.barrier()
