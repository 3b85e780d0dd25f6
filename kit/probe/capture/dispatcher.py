"""Intercepts collectives in torch's dispatcher, where those that DDP issues from C++ pass too."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from .. import stacks
from ..in_flight import Call
from ..patching import Function
from ..recorder import Recorder
from . import torch_internals
from .collectives import Collectives, Request
from .communicators import SHORT_TIMEOUT_S
from .torch_internals import reduce_name, tensors_in

# For each c10d op: its name in a trace, and the argument whose size must be the same on all ranks.
OPS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("monitored_barrier", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
# Their records depend on more than one tensor and some numbers, or they count their positions apart.
_UNREPEATED = ("all_to_all", "monitored_barrier", "send", "recv")
LOCAL_OPS = ("check_for_nan",)
_FUNCTIONAL_WAITS = ("wait_tensor", "wait_tensors")

# The collectives of the open trace, if there is one.
Current = Callable[[], "Collectives | None"]


def install(recorder: Recorder, current: Current) -> None:
    for name, overload in torch_internals.operations("c10d").items():
        arguments = torch_internals.argument_names(overload)
        if name in OPS and "process_group" in arguments and torch_internals.is_all_positional(overload):
            make_kernel = functools.partial(_tracing_kernel, recorder, current, name, arguments)
        elif name not in LOCAL_OPS:
            make_kernel = functools.partial(_unknown_kernel, recorder, name)
        else:
            continue
        torch_internals.intercept("c10d", name, overload, make_kernel)
    for name, overload in torch_internals.operations("_c10d_functional").items():
        if name in _FUNCTIONAL_WAITS:
            make_kernel = functools.partial(_waiting_kernel, recorder, current)
            torch_internals.intercept("_c10d_functional", name, overload, make_kernel)


def _tracing_kernel(recorder: Recorder, current: Current, name: str, names: list[str], proceed: Function) -> Function:
    from ..inert_torch import function_modes  # Not at the top: this module is loaded before torch.nn.

    op, sized = OPS[name]
    below, coalesced = torch_internals.keys_below_capture(), "coalesced" in name
    unbox_group, unbox_work = torch_internals.c10d().ProcessGroup.unbox, torch_internals.c10d().Work.unbox
    at = {name: index for index, name in enumerate(names)}.get
    group_at, reduce_at, root_at, tag_at = names.index("process_group"), at("reduce_op"), at("root_rank"), at("tag")
    # The dispatcher drops trailing arguments that have their default.
    peer_at, async_at, timeout_at = at("dst", at("src")), at("async_op", sys.maxsize), at("timeout", sys.maxsize)

    is_called_directly = torch_internals.kernels_get_key_sets()
    may_repeat = is_called_directly and op not in _UNREPEATED and not coalesced
    numbers_from = min(index for index in (root_at, async_at, timeout_at) if index)

    def begin(collectives: Collectives, caller: FrameType | None, args: tuple) -> Call | None:
        if not is_called_directly:
            caller = stacks.outside_probe(caller)
        by_device = collectives.communicators.of(unbox_group(args[group_at]))
        tensors, given = tensors_in(args[sized]), len(args)
        sends: tuple[int, ...] = ()
        receives: tuple[int, ...] = ()
        if op == "all_to_all" and by_device:
            size = len(next(iter(by_device.values())).ranks)
            splits = args[3:5] if "input_split_sizes" in names else ((), ())
            receives, sends = (_shares(args[side], splits[side], size) for side in (0, 1))
        request = Request(
            op,
            given > async_at and not args[async_at],
            reduce_name(args[reduce_at], caller) if reduce_at else "",
            args[root_at] if root_at else None,
            args[peer_at] if peer_at else None,
            args[tag_at] if tag_at else 0,
            sends,
            receives,
            given > timeout_at and 0 <= args[timeout_at] < SHORT_TIMEOUT_S * 1000,
            coalesced,
        )
        return collectives.begin(caller, by_device, request, tensors)

    def kernel(keyset: Any, *args: Any) -> Any:
        call, collectives = None, current()
        if collectives:
            try:
                caller, tensor = sys._getframe().f_back, args[sized]
                if type(tensor) is list and len(tensor) == 1:
                    tensor = tensor[0]
                if may_repeat and caller and type(tensor) is Tensor and not function_modes():
                    group = collectives.communicators.of(unbox_group(args[group_at]))
                    reduce = reduce_name(args[reduce_at], caller) if reduce_at else ""
                    place = tensor.is_cpu or tensor.device
                    arguments = name, group, reduce, args[numbers_from:], tensor.dtype, tensor.shape, place
                    call = collectives.repeats.begin(arguments, tensor, caller, begin, args)
                else:
                    call = begin(collectives, caller, args)
            except Exception as error:
                recorder.absorb(error)
        if not (collectives and call):
            return proceed(keyset & below, *args)
        try:
            result = proceed(keyset & below, *args)
        except BaseException as error:
            recorder.guarded(collectives.refused)(call, call.request, error)
            raise
        if not call.is_awaited_next:
            try:
                boxed = result[-1] if type(result) is tuple else result
                work = None if boxed is None else unbox_work(boxed)
                tensors = tensors_in(args[sized])
                collectives.issued(call, call.request, work, args[0], bool(tensors) and tensors[0].is_cuda)
            except Exception as error:
                recorder.absorb(error)
        return result

    return kernel


def _unknown_kernel(recorder: Recorder, name: str, proceed: Function) -> Function:
    below = torch_internals.keys_below_capture()

    @recorder.guarded
    def note() -> None:
        if recorder.trace:
            recorder.trace.table.note_unseen(f"the probe does not know this torch's operation c10d::{name}")

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        note()
        return proceed(keyset & below, *args, **kwargs)

    return kernel


def _waiting_kernel(recorder: Recorder, current: Current, proceed: Function) -> Function:
    below, guarded = torch_internals.keys_below_capture(), recorder.guarded

    def kernel(keyset: Any, awaited: Any, *args: Any, **kwargs: Any) -> Any:
        if not (collectives := current()):
            return proceed(keyset & below, awaited, *args, **kwargs)
        following = collectives.following
        calls = guarded(following.begin_tensor_waits)(tensors_in(awaited)) or ()
        try:
            result = proceed(keyset & below, awaited, *args, **kwargs)
        except BaseException as error:
            for call in calls:
                guarded(following.wait_failed)(call, error)
            raise
        for call in calls:
            guarded(following.end_wait)(call)
        return result

    return kernel


def _shares(argument: Any, rows: Any, size: int) -> tuple[int, ...]:
    """The elements that go to, or come from, each rank in an all-to-all."""
    counts = tuple(tensor.numel() for tensor in tensors_in(argument))
    if type(argument) is list:
        return counts
    if not rows:
        return (counts[0] // size,) * size
    return tuple(count * (counts[0] // max(sum(rows), 1)) for count in rows)
