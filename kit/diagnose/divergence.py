"""Finds where two ranks diverged, which is often well before they blocked: barriers pair with any other barrier.

A difference after which the ranks were back in step is legal. The root is the start of the last one, which never
healed. Aligning the two sequences shows whether they healed, and which rank issued something that the other did not.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Indel

from ..format.frames import Frame
from ..format.moment import Moment, Phase, Stage
from ..model import purposes
from ..model.collective import Collective, Communicator, Site
from ..model.matches import Matches
from ..model.trace import Trace

_HISTORY = 20_000
_LOOKAHEAD = 50


@dataclass(frozen=True)
class Divergence:
    """What two ranks issued at the first position that differs. One of them may have issued nothing there."""

    communicator: Communicator
    position: int
    first: Collective | None
    second: Collective | None
    extra: Collective | None = None  # the one of the two that the other rank skipped, if the alignment shows it

    @property
    def time(self) -> int:
        return min(each.start for each in (self.first, self.second) if each)


def reason_for(site: Site) -> Hashable:
    """Why a collective was issued. Only the script's own collectives have nothing but their lines to go by."""
    purpose = site.purpose
    lines = tuple((frame.function, frame.line) for frame in site.user_frames) if purpose.kind == "script" else ()
    return purpose.kind, purpose.name, site.attribute, lines


def find_divergence(
    matches: Matches, first: Trace, second: Trace, communicator: Communicator, mismatch_at: int | None = None
) -> Divergence | None:
    """`mismatch_at` is a position at which the two are known to be incompatible."""
    sequences = _common_history(matches, first, second, communicator, mismatch_at)
    numbers: dict[Hashable, int] = {}
    reasons = [_tokens(trace, sequence, numbers) for trace, sequence in zip((first, second), sequences, strict=True)]
    end = min(map(len, sequences))
    if mismatch_at is not None:
        end = min(end, int((first.calls["position"][sequences[0]] < mismatch_at).sum()))

    def at(offset: int) -> list[Collective | None]:
        pairs = zip((first, second), sequences, strict=True)
        return [trace.collective(sequence[offset]) if offset < len(sequence) else None for trace, sequence in pairs]

    blocks = Indel.editops(*reasons).as_matching_blocks()[:-1]
    # Barriers pair with anything, so only another op shows that the ranks were back in step.
    is_barrier = np.array([each.op == "barrier" for each in first.signatures], bool)
    telling = ~is_barrier[first.calls["signature"][sequences[0][:end]]]
    in_step = [block for block in blocks if block.a == block.b and telling[block.a : block.a + block.size].any()]
    offset = min(max((block.a + block.size for block in in_step), default=0), end)
    shifted = next((block for block in blocks if block.a != block.b and min(block.a, block.b) >= offset), None)
    # Until the sequences shift, the same op for the same purpose from another line is no difference.
    while offset < (min(shifted.a, shifted.b, end) if shifted else end) and _alike(*at(offset)):
        offset += 1
    pair = at(offset)
    extra = pair[shifted.b > shifted.a] if shifted else None
    if (slip := _start_of_slip(first, second, sequences, offset, pair)) is not None:
        pair = at(slip)
        extra = min(filter(None, pair), key=lambda each: _training_order(each.moment))
    present = pair[0] or pair[1]
    return Divergence(communicator, present.position, pair[0], pair[1], extra) if present else None


def _common_history(
    matches: Matches, first: Trace, second: Trace, communicator: Communicator, mismatch_at: int | None
) -> list[np.ndarray]:
    """Both sequences, from one position: the recent positions that both have, and then what only one has."""
    sequences = [matches.sequence(trace.rank, communicator) for trace in (first, second)]
    positions = [trace.calls["position"][sequence] for trace, sequence in zip((first, second), sequences, strict=True)]
    common = np.intersect1d(*positions)
    last = int(common[-1]) if len(common) else -1
    if mismatch_at is not None:
        last = min(last, mismatch_at)
    start = last - _HISTORY
    for trace, sequence, own in zip((first, second), sequences, positions, strict=True):
        # Join makes a rank shadow the others' collectives, legally, and leaves their step counts apart.
        joining = np.array([site.purpose == purposes.JOIN for site in trace.sites], bool)[trace.calls["site"][sequence]]
        start = max(start, int(own[joining & (own < last)].max(initial=0)) if joining.any() else start)
    return [
        sequence[(own >= start) & (own <= last + _LOOKAHEAD) & ((own > last) | np.isin(own, common))]
        for sequence, own in zip(sequences, positions, strict=True)
    ]


def _tokens(trace: Trace, sequence: np.ndarray, numbers: dict[Hashable, int]) -> list[int]:
    reasons = np.array([numbers.setdefault(reason_for(site), len(numbers)) for site in trace.sites], np.int64)
    ops = np.array([numbers.setdefault((each.op, each.dtype), len(numbers)) for each in trace.signatures], np.int64)
    calls = trace.calls[sequence]
    return (reasons[calls["site"]] << 20 | ops[calls["signature"]]).tolist()


def _alike(first: Collective | None, second: Collective | None) -> bool:
    if not first or not second:
        return False
    return (first.op, first.purpose, first.site.attribute) == (second.op, second.purpose, second.site.attribute)


def _training_order(moment: Moment) -> tuple[int, int, int]:
    return moment.run, moment.epoch, moment.step


def _start_of_slip(
    first: Trace, second: Trace, sequences: list[np.ndarray], offset: int, pair: list[Collective | None]
) -> int | None:
    """A rank that skips a whole step stays in step by purpose: its next step pairs with the others' current one."""
    ours, theirs = (trace.calls[sequence[:offset]] for trace, sequence in zip((first, second), sequences, strict=True))
    apart = (ours["run"] != theirs["run"]) | (ours["epoch"] != theirs["epoch"]) | (ours["step"] != theirs["step"])
    if not offset or not apart[-1]:
        return None
    lagging = pair[_training_order(Moment.of(theirs[-1])) < _training_order(Moment.of(ours[-1]))]
    # Outside a Trainer, step counts can differ harmlessly. They matter only if a step is now left over.
    if ours["stage"][-1] == Stage.NONE and not (lagging and lagging.purpose == purposes.GRADIENTS):
        return None
    start = 0 if apart.all() else len(apart) - int(apart[::-1].argmin())
    gradients = np.array([site.purpose == purposes.GRADIENTS for site in first.sites], bool)[ours["site"][start:]]
    return start if gradients.any() else None


def earlier_in_program(first: Collective, second: Collective) -> tuple[Collective | None, bool]:
    """The one of two collectives that the script comes to first, so that the other rank has gone past it.

    The flag is False if the two are in one loop, where the other rank may instead be a round ahead.
    """
    orders = [_training_order(each.moment) for each in (first, second)]
    if first.moment.evaluating and first.moment.stage == second.moment.stage and orders[0] == orders[1]:
        moments = (first.moment, second.moment)
        orders = [(each.loader, each.phase & Phase.EVAL_LOOP_DONE, each.eval_step) for each in moments]
    if orders[0] != orders[1]:
        return first if orders[0] < orders[1] else second, True
    fork = fork_of(first.site, second.site)
    if fork is None:
        return None, False
    return first if fork[0].line < fork[1].line else second, not set(fork[0].loops) & set(fork[1].loops)


def fork_of(first: Site, second: Site) -> tuple[Frame, Frame] | None:
    """The function in which two stacks are first on different lines."""
    # Ranks may have been started differently, so the comparison begins at the first user frame that they share.
    # Spawned ranks may share none, and were all started alike.
    names = [(frame.file, frame.function) for frame in second.stack]
    shared = (
        (depth, names.index((frame.file, frame.function)))
        for depth, frame in enumerate(first.stack)
        if frame.user and (frame.file, frame.function) in names
    )
    ours_from, theirs_from = next(shared, (0, 0))
    for ours, theirs in zip(first.stack[ours_from:], second.stack[theirs_from:], strict=False):
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            return None
        if ours.line != theirs.line:
            return ours, theirs
    return None
