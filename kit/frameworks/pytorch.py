"""What torch's own frames say about a collective."""

from ..model.purposes import GRADIENTS, JOIN, Purpose

PURPOSES = (
    (r"torch/distributed/algorithms/join\.py", JOIN),
    (
        r":(init_process_group|new_group|split_group|shrink_group|init_device_mesh)$",
        Purpose("framework", "group", "creating a group"),
    ),
    (r":\w*(sync_buffers|sync_module_buffers)$", Purpose("model", "buffers", "broadcasting the model's buffers")),
    (r"torch/distributed/.*fsdp/.*:\w*(unshard|all_gather)", Purpose("model", "shards", "gathering parameters")),
    (r"torch/nn/modules/_functions\.py", Purpose("model", "batchnorm", "synchronizing batch norm statistics")),
    (r"torch/autograd/.*backward$|/ddp_comm_hooks/|/fsdp/.*:\w*(post_backward|foreach_reduce)", GRADIENTS),
    (r"torch/nn/parallel/distributed\.py:__init__", Purpose("framework", "ddp", "setting up DDP")),
    (r"torch/nn/parallel/distributed\.py", Purpose("framework", "ddp forward", "starting a DDP forward pass")),
    (r"/distributed/checkpoint/", Purpose("checkpoint", "save", "saving a checkpoint")),
)
