"""Compares what the ranks of each communicator issued at each position. It takes linear time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..format.records import State
from ..model import purposes
from ..model.collective import Collective, Communicator, Signature, Site
from ..model.recording import Attempt
from ..model.trace import Trace

# A drift makes every later position differ, and only the first few tell anything new.
_MOST_POSITIONS = 200
# A script may mean to read bytes as another dtype. Where these are the purpose, nothing does.
_TYPED_PURPOSES = ("log", "metric", "model")


@dataclass(frozen=True)
class Slot:
    """The collectives that ranks issued at one position of one communicator."""

    communicator: Communicator
    position: int
    collectives: list[Collective]

    @property
    def time(self) -> int:
        return max(collective.start for collective in self.collectives)

    @property
    def completed(self) -> bool:
        return all(collective.state == State.DONE for collective in self.collectives)


@dataclass(frozen=True)
class Disagreements:
    mismatches: list[Slot]  # the ops cannot work together, or have garbled a framework's values
    reductions: list[Slot]  # they can, but one sums where another takes the maximum
    crossings: list[Slot]  # they can, but a logged value or a metric is paired with something else


def requirement(collective: Collective) -> Hashable:
    """What must be equal on all ranks. Shapes need not be: only the size is."""
    return collective.signature.requirement, 0 if collective.traits.is_uneven else collective.size


def shares(signature: Signature) -> tuple[list[int], list[int]]:
    """How much an all-to-all sends to each rank, and how much it expects from each."""
    width = signature.unit[1]
    return [count * width for count in signature.sends], [count * width for count in signature.receives]


def value_carried(site: Site) -> Hashable:
    """Identifies the logged value, metric or sharded module in a collective. Everything else counts as the same."""
    purpose = site.purpose
    return (purpose.kind, purpose.name) if purpose.kind in ("log", "metric") else site.attribute or None


def find_disagreements(attempt: Attempt) -> Disagreements:
    disagreements = Disagreements([], [], [])
    numbers: dict[Hashable, int] = {}

    def numbered(items: list[Any], describe: Callable[[Any], Hashable]) -> np.ndarray:
        return np.array([numbers.setdefault(describe(item), len(numbers)) for item in items], np.int64)

    lookups = {
        rank: (
            numbered(trace.signatures, lambda signature: signature.requirement),
            np.array([signature.unit[1] for signature in trace.signatures], np.int64),
            numbered(trace.signatures, lambda signature: signature.dtype),
            np.array([site.purpose.kind in _TYPED_PURPOSES for site in trace.sites], bool),
            numbered(trace.signatures, lambda signature: signature.reduce),
            numbered(trace.sites, value_carried),
            np.array([signature.traits.is_uneven for signature in trace.signatures], bool),
            np.array([signature.traits.is_empty for signature in trace.signatures], bool),
        )
        for rank, trace in attempt.traces.items()
    }

    def columns(trace: Trace, sequence: np.ndarray) -> np.ndarray:
        required, width, dtype, typed, reduce, carried, uneven, empty = lookups[trace.rank]
        signature, site, elements = (trace.calls[name][sequence] for name in ("signature", "site", "elements"))
        sizes = np.where(uneven[signature], -1, elements * width[signature])
        values = np.where(empty[signature], -1, carried[site])
        return np.stack([required[signature], sizes, reduce[signature], values, dtype[signature], typed[site]])

    for communicator in attempt.matches.communicators:
        traces = [
            trace for trace in attempt.members(communicator) if communicator in attempt.matches.sequences(trace.rank)
        ]
        if len(traces) > 1:
            _compare(attempt, communicator, traces, columns, disagreements)
    for slots in (disagreements.mismatches, disagreements.reductions, disagreements.crossings):
        slots.sort(key=lambda slot: slot.time)
    return disagreements


def _compare(
    attempt: Attempt,
    communicator: Communicator,
    traces: list[Trace],
    columns: Callable[[Trace, np.ndarray], np.ndarray],
    disagreements: Disagreements,
) -> None:
    positions = np.zeros(0, np.uint32)
    for trace in traces:
        own = trace.calls["position"][attempt.matches.sequence(trace.rank, communicator)]
        if not np.array_equal(own, positions[: len(own)]):
            positions = np.union1d(positions, own)
    # Each rank is compared with whichever rank first reached the position.
    reference = np.zeros((6, len(positions)), np.int64)
    reached = np.zeros(len(positions), bool)
    differs = np.zeros((6, len(positions)), bool)
    for trace in traces:
        sequence = attempt.matches.sequence(trace.rank, communicator)
        own, table = trace.calls["position"][sequence], columns(trace, sequence)
        at: Any = slice(len(own)) if np.array_equal(own, positions[: len(own)]) else np.searchsorted(positions, own)
        if not reached[at].all():
            reference[:, at] = np.where(reached[at], reference[:, at], table)
            reached[at] = True
        differs[:, at] |= reference[:, at] != table
    op_differs, size_differs, reduce_differs, value_differs, dtype_differs, typed_differs = differs
    _, sizes, *_, typed = reference
    mismatched = op_differs | size_differs
    if (sizes == -1).any():
        mismatched |= np.isin(positions, _uneven_exchanges(attempt, communicator, traces))
    most = max(4, _MOST_POSITIONS * 8 // max(len(traces), 8))
    garbled: list[Slot] = []
    for slots, found in (
        (disagreements.mismatches, mismatched),
        (garbled, dtype_differs & (typed_differs | (typed == 1)) & ~mismatched),
        (disagreements.reductions, reduce_differs & ~value_differs & ~mismatched),
        (disagreements.crossings, value_differs & ~dtype_differs & ~mismatched),
    ):
        for position in positions[found][:most].tolist():
            collectives = attempt.matches.paired(communicator, position)
            # On torch 1, Join's stand-ins are seen and the ops of DDP's that they stand in for are not.
            shadowed = any(each.op == "unseen" for each in collectives) and any(
                each.purpose == purposes.JOIN for each in collectives
            )
            if len(collectives) > 1 and not shadowed:
                slots.append(Slot(communicator, position, collectives))
    disagreements.mismatches.extend(slot for slot in garbled if slot.completed)  # They hold nobody up.


def _uneven_exchanges(attempt: Attempt, communicator: Communicator, traces: list[Trace]) -> list[int]:
    """The positions of all-to-alls in which some rank sends another more or less than it expects."""
    size, place = len(communicator.ranks), {rank: number for number, rank in enumerate(communicator.ranks)}
    exchanges: dict[int, list[tuple[int, Signature]]] = {}
    for trace in traces:
        usable = np.array([len(each.sends) == len(each.receives) == size for each in trace.signatures], bool)
        calls = trace.calls[attempt.matches.sequence(trace.rank, communicator)]
        for position, signature in calls[usable[calls["signature"]]][["position", "signature"]].tolist():
            exchanges.setdefault(position, []).append((place[trace.rank], trace.signatures[signature]))
    uneven, verdicts = [], {}
    for position, parts in exchanges.items():
        identity = tuple((member, id(signature)) for member, signature in parts)
        if identity not in verdicts:
            members = [member for member, _ in parts]
            sent, expected = np.array([shares(signature) for _, signature in parts])[:, :, members].swapaxes(0, 1)
            verdicts[identity] = (sent != expected.T).any()
        if verdicts[identity]:
            uneven.append(position)
    return uneven
