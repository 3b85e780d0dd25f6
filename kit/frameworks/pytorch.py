"""What torch's own frames and errors say: those of groups, DDP and DTensor."""

from ..model.purposes import BUFFERS, DDP_FORWARD, GRADIENTS, JOIN, Purpose
from .cures import Cures

SET_UP_PURPOSES = (
    (r"torch/distributed/algorithms/join\.py", JOIN),
    (
        r":(init_process_group|new_group|split_group|shrink_group|init_device_mesh)$",
        Purpose("framework", "group", "creating a group"),
    ),
)
PURPOSES = (
    (r":\w*(sync_buffers|sync_module_buffers)$", BUFFERS),
    (r"torch/nn/modules/_functions\.py", Purpose("model", "batchnorm", "synchronizing batch norm statistics")),
    (r"torch/autograd/.*backward$|/ddp_comm_hooks/", GRADIENTS),
    (r"torch/nn/parallel/distributed\.py:__init__", Purpose("framework", "ddp", "setting up DDP")),
    (r"torch/nn/parallel/distributed\.py", DDP_FORWARD),
)
# The script asks for these itself, so its lines tell them apart.
TENSOR_PURPOSES = (
    (
        r"torch/nn/utils/clip_grad\.py",
        Purpose("script", "norm", "computing the gradients' norm", "clip the gradients on every rank"),
    ),
    (
        r"torch/distributed/_?tensor/.*:full_tensor$",
        Purpose(
            "script",
            "full_tensor",
            "gathering a full tensor from its shards",
            "call full_tensor() on every rank, and use the result on one",
        ),
    ),
    (
        r"torch/distributed/_?tensor/",
        Purpose(
            "script",
            "dtensor",
            "redistributing a DTensor",
            "run this on every rank, since a DTensor's operations communicate, or take the local shard with to_local()",
        ),
    ),
)
# Patterns of an exception's message. torch raises plain RuntimeErrors for these.
ERRORS = (
    (
        r"mark a variable ready only once",
        "pass use_reentrant=False to activation checkpointing, or static_graph=True to DDP",
    ),
    (
        r"'DistributedDataParallel' object has no attribute",
        "unwrap the model: its own attributes and methods are on {unwrap}",
    ),
)
CURES = Cures(
    marker="/torch/",
    unused="pass find_unused_parameters=True to DistributedDataParallel",
    unwrap="ddp.module",
    join="put the loop under `with Join([model]):`, from torch.distributed.algorithms.join",
    agree="dist.broadcast(flag, src=0), or dist.all_reduce with ReduceOp.MAX if any rank may decide",
)
