"""Intercepts collectives in torch's dispatcher, where those that DDP issues from C++ pass too."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import torch_internals
from .collectives import SHORT_TIMEOUT_S, Collectives, Request
from .recorder import Call
from .torch_internals import reduce_name, tensors_in

# For each c10d op: its name in a trace, and the argument whose size must be the same on all ranks.
_OPS = {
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
    "scatter_": ("scatter", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("monitored_barrier", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}


def install(collectives: Collectives) -> None:
    for c10d_op, (op, sized) in _OPS.items():
        if names := torch_internals.argument_names(c10d_op):
            torch_internals.intercept(c10d_op, _tracer(collectives, op, sized, names))


def _tracer(collectives: Collectives, op: str, sized: int, names: list[str]) -> Callable[..., Any]:
    recorder = collectives.recorder
    unbox_group, unbox_work = torch_internals.c10d().ProcessGroup.unbox, torch_internals.c10d().Work.unbox
    at = {name: index for index, name in enumerate(names)}.get
    group_at, reduce_at, root_at, tag_at = names.index("process_group"), at("reduce_op"), at("root_rank"), at("tag")
    peer_at, async_at = at("dst", at("src")), at("async_op")

    @recorder.guarded
    def begin(args: tuple) -> Call | None:
        tensors = tensors_in(args[sized])
        if recorder.meeting or (tensors and tensors[0].is_meta):
            return None
        channel = collectives.channel_of(unbox_group(args[group_at]))
        if not channel:
            return None
        # The frames between are the guard, `around` and the kernel. C++ may have called that with no frame at all.
        frame = sys._getframe(3).f_back
        request = Request(
            op,
            tensors,
            reduce_name(args[reduce_at], frame) if reduce_at else "",
            args[root_at] if root_at else None,
            args[peer_at] if peer_at else None,
            args[tag_at] if tag_at else 0,
        )
        if op == "all_to_all":
            splits = args[3:5] if "input_split_sizes" in names else ((), ())
            receives, sends = (_shares(args[side], splits[side], len(channel.ranks)) for side in (0, 1))
            request = request._replace(sends=sends, receives=receives)
        elif op == "monitored_barrier":
            request = request._replace(timed=args[names.index("timeout")] < SHORT_TIMEOUT_S * 1000)
        return collectives.begin(frame, channel, request)

    @recorder.guarded
    def issued(call: Call, args: tuple, result: Any) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        # NCCL gives a synchronous op no Work. The dispatcher drops trailing arguments that have their default.
        synchronous = call.on_device and async_at and len(args) > async_at and not args[async_at]
        collectives.issued(call, op, None if boxed is None or synchronous else unbox_work(boxed))

    def around(proceed: Callable[..., Any], leading: tuple, args: tuple) -> Any:
        call = begin(args) if recorder.writer else None
        if call is None:
            return proceed(*leading, *args)
        try:
            result = proceed(*leading, *args)
        except BaseException as error:
            collectives.refused(call, op, error)
            raise
        issued(call, args, result)
        return result

    return around


def _shares(argument: Any, rows: Any, size: int) -> tuple[int, ...]:
    """The elements that go to, or come from, each rank in an all-to-all."""
    if isinstance(argument, list):
        return tuple(tensor.numel() for tensor in argument)
    if not rows:
        return (argument.numel() // size,) * size
    return tuple(count * (argument.numel() // max(sum(rows), 1)) for count in rows)
