"""Sends and receives: the other end of one, and what it tells about a rank that is blocked or has aborted."""

from __future__ import annotations

import signal

import numpy as np

from ..trace import layout
from ..trace.model import POINT_TO_POINT, Attempt, Collective, Trace
from .verdict import Finding, Mark
from .wording import distinct, most_telling, ordinal, payload, places_of, plural, side_of


def complementary(trace: Trace, own: Collective) -> np.ndarray:
    """The indices of a peer's receives for this send's lane, or of its sends for this receive's."""
    fits = [
        each.op in POINT_TO_POINT - {own.op}
        and (each.group, each.tag) == (own.group, own.signature.tag)
        and each.peer in (own.rank, None)
        for each in trace.signatures
    ]
    return np.flatnonzero(np.array(fits, bool)[trace.calls["signature"]] & (trace.calls["state"] != layout.WITHDRAWN))


def _last_partner(attempt: Attempt, own: Collective) -> Collective | None:
    """The other end of this message or, if there is none yet, of the one before."""
    peer = attempt.traces.get(own.signature.peer) if own.signature.peer is not None else None
    if peer is None or own.op not in POINT_TO_POINT:
        return None
    indices = complementary(peer, own)
    indices = indices[peer.calls["position"][indices] <= own.position]
    return peer.collective(indices[-1]) if len(indices) else None


def add_message_count(finding: Finding, attempt: Attempt, blocked: Collective) -> None:
    """Cite the line at which the peer handled the earlier messages, since that is the one that it skipped."""
    last = _last_partner(attempt, blocked)
    if last and last.position < blocked.position:
        handled = f"{'sent' if last.op == 'send' else 'received'} {plural(last.position + 1, 'message')}"
        finding.notes.append(
            f"rank {last.rank} {handled}, and rank {blocked.rank} is at its {ordinal(blocked.position + 1)}"
        )
        finding.places = distinct(finding.places[:2] + places_of(last, [last.rank])[:1] + finding.places[2:])


def open_receives(trace: Trace) -> list[Collective]:
    """Gloo aborts from a thread of its own as the message arrives, whether or not the rank waits for it yet."""
    if trace.exit_status != -signal.SIGABRT:
        return []
    outstanding = map(trace.collective, np.flatnonzero(trace.calls["state"] == layout.OUTSTANDING).tolist())
    return [each for each in outstanding if each.op == "recv"]


def oversized_message(attempt: Attempt, failed_in: Collective) -> Finding | None:
    """Gloo aborts a receiver that is sent more than it has room for."""
    partner = _last_partner(attempt, failed_in)
    if not partner or partner.position != failed_in.position or payload(partner) == payload(failed_in):
        return None
    ends = send, receive = sorted((failed_in, partner), key=lambda each: each.op != "send")
    sent = f"rank {send.rank} sends {payload(send)}"
    return Finding(
        severity="error",
        kind="mismatch",
        headline=f"mismatch: {sent}, but rank {receive.rank} expects {payload(receive)}",
        places=most_telling(*(places_of(each, [each.rank]) for each in ends)),
        help="receive into a tensor of the size and dtype that is sent; if the size varies, send that first",
        ranks=[failed_in.rank],
        sides=[side_of(each, [each.rank], sized=True) for each in ends],
        marks=[Mark(each.rank, each.index, "parted") for each in ends],
    )
