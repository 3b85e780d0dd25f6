"""What the frames of Accelerate say."""

from ..model.purposes import Purpose
from .cures import Cures


def _operation(name: str, cure: str) -> tuple[str, Purpose]:
    """One that the script asks for itself, so that its lines tell two of them apart."""
    return rf"/accelerate/(accelerator|state|utils/\w+)\.py:{name}$", Purpose("script", name, f"in {name}()", cure)


_USE_ON_ONE = "on every rank, and keep only the use of its result under the condition"
PURPOSES = (
    (
        r"/accelerate/accelerator\.py:(save_state|save_model|get_state_dict)$",
        Purpose(
            "checkpoint",
            "save",
            "saving with Accelerate",
            "call it on every rank: Accelerate itself decides which of them write",
        ),
    ),
    (
        r"/accelerate/accelerator\.py:load_state$",
        Purpose("checkpoint", "load", "loading with Accelerate", "call accelerator.load_state on every rank"),
    ),
    (
        r"/accelerate/accelerator\.py:prepare$",
        Purpose("framework", "prepare", "in accelerator.prepare()", "call accelerator.prepare on every rank"),
    ),
    (
        r"/accelerate/data_loader\.py",
        Purpose(
            "framework",
            "loader",
            "reading a prepared data loader",
            "run this loop on every rank, since a prepared loader communicates, or read one that was not prepared",
        ),
    ),
    (
        r"/accelerate/accelerator\.py:gather_for_metrics$",
        Purpose(
            "script",
            "gather_for_metrics",
            "gathering results in gather_for_metrics()",
            "run the evaluation on every rank, and keep only the use of its result under the condition",
        ),
    ),
    _operation("check_trigger", "call check_trigger() on every rank, in every step"),
    _operation("main_process_first", "enter main_process_first() on every rank: it orders them itself"),
    _operation("wait_for_everyone", "call wait_for_everyone() on every rank, outside the condition"),
    *(
        _operation(name, f"call {name}() {_USE_ON_ONE}")
        for name in ("pad_across_processes", "gather", "gather_object", "reduce", "broadcast", "broadcast_object_list")
    ),
)
GATHERS = ("gather", "gather_for_metrics")
PAD = "make the tensors the same size first, with accelerator.pad_across_processes, or use gather_object"
CURES = Cures(
    marker="/accelerate/",
    unused="give the Accelerator kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]",
    unwrap="accelerator.unwrap_model(model)",
    join="pass the loader through accelerator.prepare, or put the loop under accelerator.join_uneven_inputs([model])",
    agree="accelerator.set_trigger() where it is made, and accelerator.check_trigger() on every rank",
)
