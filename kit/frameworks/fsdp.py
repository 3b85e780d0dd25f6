"""What the frames and errors of FSDP say, for both the wrapper class and fully_shard."""

from ..model.purposes import GRADIENTS, Purpose

_FILES = r"torch/distributed/.*fsdp/.*"
SAME_MODULES = (
    "FSDP gathers each module's parameters from all ranks, so run the same modules on every rank, in the same order: "
    "where a rank has no input for one, give it a dummy input and add 0 times its output to the loss"
)
EVERY_BACKWARD = "run the backward pass on every rank in every step: to skip a batch, multiply its loss by 0"

FORWARD = Purpose(
    "model",
    "shards",
    "gathering parameters",
    "run this forward pass on every rank, with a dummy input if need be: each holds only a shard of the parameters",
)
BACKWARD = Purpose("model", "backward shards", "gathering parameters again for the backward pass", EVERY_BACKWARD)
PURPOSES = (
    (
        _FILES + r":summon_full_params$|/fsdp/_unshard_param_utils\.py:_unshard_params$",
        Purpose(
            "model",
            "summon",
            "gathering the full parameters",
            "enter summon_full_params on every rank: with rank0_only=True only rank 0 holds the result",
        ),
    ),
    (
        r"/fsdp/(_state_dict|_optim)_utils\.py",
        Purpose(
            "checkpoint",
            "state dict",
            "gathering the state dict",
            "call state_dict() on every rank, and keep only the writing of the file under the condition",
        ),
    ),
    (
        _FILES + r":clip_grad_norm_$",
        Purpose("framework", "norm", "computing the gradients' norm", "call clip_grad_norm_ on every rank"),
    ),
    (_FILES + r":(_?pre_backward(_hook)?|_backward_prefetch)$", BACKWARD),
    (_FILES + r":\w*(post_backward|foreach_reduce)", GRADIENTS),
    (_FILES + r":\w*(unshard|all_gather|pre_forward)", FORWARD),
    (_FILES + r":__init__$", Purpose("framework", "fsdp", "setting up FSDP", "wrap the same model on every rank")),
)
ERRORS = (
    (
        r"mixed torch\.Tensor and DTensor",
        "if the module is sharded, call it and not its forward(), and pass other methods to "
        "register_fsdp_forward_method: only then are its parameters gathered",
    ),
)
