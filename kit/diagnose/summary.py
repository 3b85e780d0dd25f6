"""Adds to a verdict what ran, on what, and what could not be seen."""

from __future__ import annotations

from ..model.recording import Attempt, Recording
from ..verdict.verdict import Verdict, name_ranks
from .wording import count_findings, plural

_BACKEND_NAMES = {"gloo": "Gloo", "nccl": "NCCL", "mpi": "MPI"}


def hardware(attempt: Attempt) -> tuple[str, str]:
    """The device and the backend that carried the collectives."""
    signatures = [each for trace in list(attempt.traces.values())[:8] for each in trace.signatures]
    backends = " ".join({each.communicator.backend for each in signatures})
    on_device = any(each.on_device for each in signatures)
    if not signatures:
        return "", ""
    named = [name for name in _BACKEND_NAMES if name in backends]
    backend = "nccl" if on_device or named == ["nccl"] else named[0] if named else "gloo"
    on_gpu = backend == "nccl" or any(trace.process.device for trace in attempt.traces.values())
    return "cuda" if on_gpu else "cpu", backend


def describe_world(attempt: Attempt) -> str:
    device, backend = hardware(attempt)
    on = f" on {'GPU' if device == 'cuda' else 'CPU'} with {_BACKEND_NAMES[backend]}" if device else ""
    return plural(attempt.world, "rank") + on


def describe_run(verdict: Verdict, recording: Recording) -> Verdict:
    attempt = recording.attempt
    traces = recording.traces
    verdict.ranks, verdict.missing_ranks = attempt.world, attempt.missing
    verdict.device, verdict.backend = hardware(attempt)
    count = sum(trace.recorded for trace in attempt.traces.values())
    found = count_findings(verdict.findings)
    ran = f"{describe_world(attempt)}, {plural(count, 'collective')}" if count else "no collective"
    fixed = ", fixed logging backend" if any(launch.fix for launch in recording.launches) else ""
    verdict.summary = f"{ran}{fixed}, {found}" + (f", {plural(len(verdict.hints), 'hint')}" if verdict.hints else "")

    gaps = [f"the trace is incomplete: {reason}" for reason in recording.unreadable[:5]]
    for reason in sorted({trace.incomplete for trace in traces} - {""})[:5]:
        ranks = name_ranks(trace.rank for trace in traces if trace.incomplete == reason)
        gaps.append(f"the trace of {ranks} is incomplete: {reason}")
    gaps += [f"the trace is incomplete: {fault}" for launch in recording.launches for fault in launch.probe_faults]
    verdict.trace_complete = not gaps and not attempt.missing

    notes = [note for launch in recording.launches for note in launch.notes]
    notes += verdict.notes + gaps + [limit for trace in traces for limit in trace.limits]
    if not recording.from_dumps and (dropped := max((trace.dropped_calls for trace in traces), default=0)):
        notes.append(f"the oldest {plural(dropped, 'collective')} of a rank are left out, to stay within the cap")
    if any(not launch.ended and not launch.stopped for launch in recording.latest_launches):
        what = "a node of the run" if len(recording.latest_launches) > 1 else "the run"
        notes.append(f"{what} has no recorded end: it may still be going")
    removed = recording.removed_attempts
    starts = len(recording.attempts) + removed if removed else sum(each.world > 1 for each in recording.attempts)
    if starts > 1:
        notes.append(f"the ranks were started {starts} times, and each attempt was diagnosed by itself")
    if removed:
        repeats = recording.removed_repeats
        found = f"{repeats} repeated a finding above" if repeats else "none had a finding"
        notes.append(
            f"the traces of {plural(removed, 'earlier attempt')} were removed, to stay within the cap: {found}"
        )
    verdict.notes = list(dict.fromkeys(notes))
    return verdict
