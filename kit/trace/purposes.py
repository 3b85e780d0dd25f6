"""Works out what a collective was for, from its site. It runs when a trace is read, so it serves dumps too."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .model import Site

KINDS = {
    "log": "logged value",
    "metric": "metric compute",
    "gradients": "gradients",
    "model": "buffers and parameters",
    "checkpoint": "checkpoint",
    "script": "the script's own",
    "framework": "set-up and housekeeping",
    "meeting": "SafeLogging meeting point",
}


class Purpose(NamedTuple):
    """`kind` is one of KINDS. `name` tells purposes of one kind apart. `doing` completes "rank 0 is ..."."""

    kind: str
    name: str
    doing: str


JOIN = Purpose("framework", "join", "standing in for its missing steps under Join")
GRADIENTS = Purpose("gradients", "gradients", "reducing gradients")
SIGNAL = Purpose("framework", "signal", "handling SIGTERM")
SCRIPT = Purpose("script", "", "in a collective of the script's own")
UNKNOWN = Purpose("script", "unknown", "in a collective")

# Matched against "file:function" of the library frames below the user's innermost. The first rule to match wins.
_RULES = [
    (re.compile(pattern), purpose)
    for pattern, purpose in (
        (r"torch/distributed/algorithms/join\.py", JOIN),
        (r":(init_process_group|new_group|init_device_mesh)$", Purpose("framework", "group", "creating a group")),
        (r":\w*(sync_buffers|sync_module_buffers)$", Purpose("model", "buffers", "broadcasting the model's buffers")),
        (r"torch/distributed/.*fsdp/.*:\w*(unshard|all_gather)", Purpose("model", "shards", "gathering parameters")),
        (r"torch/nn/modules/_functions\.py", Purpose("model", "batchnorm", "synchronizing batch norm statistics")),
        (r"torch/autograd/.*backward$|/ddp_comm_hooks/|/fsdp/.*:\w*(post_backward|foreach_reduce)", GRADIENTS),
        (r"torch/nn/parallel/distributed\.py:__init__", Purpose("framework", "ddp", "setting up DDP")),
        (r"torch/nn/parallel/distributed\.py", Purpose("framework", "ddp forward", "starting a DDP forward pass")),
        (
            r"lightning.*:save_checkpoint$|/distributed/checkpoint/",
            Purpose("checkpoint", "save", "saving a checkpoint"),
        ),
        (r"/callbacks/model_checkpoint\.py:setup", Purpose("framework", "checkpoints", "setting up checkpoints")),
        (r"/callbacks/model_checkpoint\.py", Purpose("checkpoint", "choose", "agreeing on a checkpoint")),
        (r"/callbacks/early_stopping\.py", Purpose("framework", "early stopping", "deciding on early stopping")),
        (r"lightning.*:\w*sigterm\w*$", Purpose("framework", "step", "starting a training step")),
    )
]


def classify(site: Site) -> Purpose:
    # A handler runs on top of whatever it interrupted, and under that code's labels.
    if any(frame.function == "_sigterm_notifier_fn" for frame in site.stack):
        return SIGNAL
    if site.meeting:
        return Purpose("meeting", site.meeting, "waiting at a meeting point")
    if site.key:
        name = f"{site.key} ({site.level})"
        if site.metric:
            return Purpose("log", name, f"computing {site.metric} for {site.key!r}")
        return Purpose("log", name, f"reducing {site.key!r}")
    if site.metric:
        return Purpose("metric", site.attribute or site.metric, f"computing {site.metric}")
    if not site.stack:
        return UNKNOWN
    library = []
    for frame in reversed(site.stack):
        if frame.user:
            break
        library.append(frame.file.replace("\\", "/") + ":" + frame.function)
    # A Flight Recorder dump has stacks but no keys.
    if any("/logger_connector/result.py:" in name for name in library):
        return Purpose("log", "", "reducing a logged value")
    if any("/torchmetrics/" in name for name in library):
        return Purpose("metric", "", "computing a metric")
    for pattern, purpose in _RULES:
        if any(pattern.search(name) for name in library):
            return purpose
    for name in library:
        if found := re.search(r"lightning.*/(?:trainer|loops)/.*:_*(\w+)$", name):
            return Purpose("framework", found[1], f"in Lightning's {found[1]}")
    return SCRIPT
