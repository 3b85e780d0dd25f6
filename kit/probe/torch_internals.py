"""Every private name of torch that the probe relies on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

CREATE_GROUP = "_new_process_group_helper"
EACH_FORWARD = "_rebuild_buckets"  # DDP calls it in every forward pass with gradients on, under no_sync too.
_TORCH = os.path.dirname(torch.__file__) + os.sep
_libraries: list[Any] = []  # A library's kernels last only as long as it does.


def c10d() -> ModuleType:
    return torch._C._distributed_c10d


def has_dispatcher_ops() -> bool:
    return hasattr(c10d().ProcessGroup, "unbox") and hasattr(c10d().Work, "unbox")


def argument_names(op: str) -> list[str] | None:
    try:
        return [argument.name for argument in getattr(torch.ops.c10d, op).default._schema.arguments]
    except (AttributeError, RuntimeError):
        return None


def intercept(op: str, around: Callable[[Callable[..., Any], tuple, tuple], Any]) -> None:
    """Route every call of a c10d op, C++'s too, through `around(proceed, leading arguments, op arguments)`.

    BackendSelect is the one dispatch key that is always on, also in inference mode.
    """
    overload = getattr(torch.ops.c10d, op).default
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    if "with_keyset" in inspect.signature(library.impl).parameters and hasattr(overload, "redispatch"):
        redispatch = overload._handle.redispatch_boxed

        def kernel(keyset: Any, *args: Any) -> Any:
            return around(redispatch, (keyset & below,), args)

        library.impl(op, kernel, "BackendSelect", with_keyset=True)
    else:
        has_kernel = functools.cache(
            functools.partial(torch._C._dispatch_has_computed_kernel_for_dispatch_key, f"c10d::{op}")
        )

        def kernel_without_keyset(*args: Any) -> Any:
            tensor = next(tensor for argument in args[:2] for tensor in tensors_in(argument))
            key = (torch._C._dispatch_keys(tensor) & below).highestPriorityTypeId()
            if not has_kernel(key.name):  # The dispatcher raises this, whereas a direct call would crash the process.
                raise NotImplementedError(f"Could not run 'c10d::{op}' with arguments from the '{key.name}' backend")
            return around(overload._op_dk, (key,), args)

        library.impl(op, kernel_without_keyset, "BackendSelect")


def tensors_in(argument: Any) -> list[Any]:
    if type(argument) is list or type(argument) is tuple:
        nested = argument and type(argument[0]) is list
        return [tensor for item in argument for tensor in item] if nested else list(argument)
    return [argument] if isinstance(argument, torch.Tensor) else []


def reduce_name(boxed: Any, caller: FrameType | None) -> str:
    """Asking the dispatcher's own argument is the slowest part of a record, so the usual callers are asked instead."""
    function = caller.f_code.co_name if caller else "_engine_run_backward"
    if function == "_engine_run_backward":  # C++ inside autograd: DDP's reducer, which always sums
        return "sum"
    from_python = function == "all_reduce" and caller and caller.f_code.co_filename.endswith("distributed_c10d.py")
    if caller and from_python and (name := _reduce_names().get(id(caller.f_locals.get("op")))):
        return name
    return c10d().ReduceOp.RedOpType(boxed.op()).name.lower() if boxed._has_method("op") else ""


@functools.cache
def _reduce_names() -> dict[int, str]:
    return {id(member): name.lower() for name, member in c10d().ReduceOp.RedOpType.__members__.items()}


def group_name(group: Any) -> str | None:
    module = torch.distributed.distributed_c10d
    names = module._world.pg_names if hasattr(module, "_world") else vars(module)["_pg_names"]
    return names.get(group)


def default_group() -> Any:
    return torch.distributed.distributed_c10d._get_default_group()


def group_ranks(group: Any) -> tuple[int, ...]:
    module = torch.distributed.distributed_c10d
    ranks = module._world.pg_group_ranks if hasattr(module, "_world") else vars(module)["_pg_group_ranks"]
    return tuple(ranks[group])


def known_groups() -> list[Any]:
    return list(vars(torch.distributed.distributed_c10d)["_pg_group_ranks"])


def sequence_number(group: Any) -> int:
    """How many collectives a group has been given, from Python or C++, plus a constant."""
    return group._get_sequence_number_for_group()


def creation_arguments(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    size = given["group_size" if "group_size" in given else "world_size"]
    ranks = given.get("global_ranks_in_group", given.get("group_ranks"))
    return {
        "rank": given.get("group_rank", given.get("rank")),
        "ranks": tuple(ranks or range(size)),
        "is_default": not torch.distributed.is_initialized(),
        "backend": str(given["backend"]),
        "name": given.get("group_name"),
        "timeout": given.get("timeout"),
    }


def waits_in_native_code(frame: FrameType) -> bool:
    """Whether `frame` is one of torch's calls into C++ that issue collectives and wait for them there."""
    name = frame.f_code.co_filename.removeprefix(_TORCH)
    return name.startswith(("autograd/", "nn/parallel/", "distributed/")) and name != frame.f_code.co_filename


def waits_for_functional_collective(frame: FrameType) -> bool:
    if frame.f_code.co_filename != _TORCH + "_ops.py":
        return False
    return "wait_tensor" in str(frame.f_locals.get("self"))


def is_compiling() -> bool:
    return hasattr(torch, "compiler") and getattr(torch.compiler, "is_compiling", bool)()


def never_inline(function: Any) -> None:
    function._torchdynamo_disable = True


def hide_from_compiler(package: str, modules: list[ModuleType]) -> None:
    """torch.compile would otherwise try to compile the probe's frames, which C++ calls in the middle of a step."""
    with contextlib.suppress(AttributeError):  # Before torch 2 there is no compiler.
        frames = torch._C._dynamo.eval_frame
        for code in _codes_of(package, modules):
            if hasattr(frames, "set_code_exec_strategy"):
                skip = frames._FrameAction.SKIP
                # A wrapper's callee is the script's own business; a kernel's callees are all the probe's.
                inner = skip if code.co_name.startswith("kernel") else frames._FrameAction.DEFAULT
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, inner))
            else:
                vars(frames)["skip_code"](code)


def _codes_of(package: str, modules: list[ModuleType]) -> Iterator[CodeType]:
    objects = [value for module in modules for value in vars(module).values()]
    objects += [value for each in objects if isinstance(each, type) for value in vars(each).values()]
    codes = [each.__code__ for each in objects if inspect.isfunction(each) and each.__module__.startswith(package)]
    while codes:
        code = codes.pop()
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield code


def next_group_name() -> str:
    """torch 1 names a group only while creating it."""
    return str(vars(torch.distributed.distributed_c10d)["_group_count"])
