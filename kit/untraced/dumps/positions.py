"""Numbers the operations in a job's dumps, so that counterparts on different ranks get the same position.

torch's own numbers can differ between the ranks. Format 1 also counts sends and receives, and nccl2 also counts calls
that it refused and calls to the group's other backend.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import pairwise

from ...format.records import NO_POSITION
from .operations import DumpedOp

ALIGNED = (
    "the dumps do not number their collectives alike, so all ranks are taken to have finished the same ones, "
    "and are compared from there"
)


def assign_positions(ops_by_rank: dict[int, list[DumpedOp]], are_whole: bool) -> list[str]:
    """Gives what had to be assumed. `are_whole` says that every dump reaches back to the start of the job."""
    sequences: dict[tuple[str, str], dict[int, list[DumpedOp]]] = defaultdict(lambda: defaultdict(list))
    for rank, ops in ops_by_rank.items():
        _count_messages([op for op in ops if op.is_message], are_whole)
        for op in ops:
            if not op.is_message:
                sequences[op.group, op.backend][rank].append(op)
    assumed = []
    for (_, backend), by_rank in sequences.items():
        if are_whole:
            for ops in by_rank.values():
                _count_from(1, ops)
        elif backend != "gloo" and any(map(_skips_numbers, by_rank.values())):
            finished = {rank: sum(op.done for op in ops) for rank, ops in by_rank.items()}
            most = max(finished.values())
            for rank, ops in by_rank.items():
                _count_from(1 + most - finished[rank], ops)
            assumed = [ALIGNED]
        else:
            for op in (op for ops in by_rank.values() for op in ops):
                op.position = op.sequence
    return assumed


def _skips_numbers(ops: list[DumpedOp]) -> bool:
    return any(after.sequence != before.sequence + 1 for before, after in pairwise(ops))


def _count_from(first: int, ops: list[DumpedOp]) -> None:
    for position, op in enumerate(ops, first):
        op.position = position


def _count_messages(messages: list[DumpedOp], are_whole: bool) -> None:
    """Where a ring has forgotten how many went before, only the open ones are counted."""
    counts: Counter[tuple] = Counter()
    for message in messages:
        route = message.group, message.backend, message.op, message.peer
        if are_whole or not message.done:
            message.position = counts[route]
            counts[route] += 1
        else:
            message.position = NO_POSITION
