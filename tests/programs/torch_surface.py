"""Prints each collective, and each way to make a group, that this Python's torch has and the probe does not know."""

import ast
import re
import sys
from pathlib import Path

import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[2]))

from kit.probe.capture import blind_spots, dispatcher, torch_internals

# The functions that give a group its name in torch.distributed, and how the probe meets each.
KNOWN_FUNCTIONS = {
    torch_internals.CREATE_GROUP,  # recorded
    "split_group",  # recorded at ProcessGroup.split_group
    "_finalize_shrunk_group",  # shrink_group makes the trace incomplete
    "_new_group_with_tag",  # A group that a custom backend makes here does so too, at its first use.
    "_register_pg_in_world",  # only the others' helper
}
KNOWN_METHODS = {"split_group", "new_window", *blind_spots.REGROUPING_METHODS}


def unknown():
    yield from torch_internals.operations("c10d").keys() - {*dispatcher.OPS, *dispatcher.LOCAL_OPS}
    for node in ast.parse(Path(dist.distributed_c10d.__file__).read_bytes()).body:
        names_a_group = re.search(r"pg_names\[\w+\] =|_register_pg_in_world\(", ast.unparse(node))
        if isinstance(node, ast.FunctionDef) and names_a_group and node.name not in KNOWN_FUNCTIONS:
            yield node.name
    for name in set(dir(dist.ProcessGroup)) - KNOWN_METHODS - {"unbox"}:
        if re.search(r"-> \S*ProcessGroup\b", getattr(dist.ProcessGroup, name).__doc__ or ""):
            yield f"ProcessGroup.{name}"


if __name__ == "__main__":
    print("unknown", sorted(unknown()))
