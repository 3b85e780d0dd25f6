"""The exception or the kill that came first."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from ...format import backend_errors
from ...format.launch import Outcome
from ...model.job_log import (
    GOES_ON,
    Earliest,
    ErrorKind,
    Exited,
    LogAttempt,
    LogEvent,
    Raised,
    Sign,
    Signalled,
    TimedOut,
)
from ...verdict.verdict import Facts, Side
from .groups import first_timeouts
from .quotes import RERUN, LogConclusion, cite, conclusion, op_of, quoting, ranks_of, shortened, timeout_sides, who

_STAMP = re.compile(r"\[E\d")
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_HOST_MEMORY = "ask for more host memory, or use less: fewer data loader workers, or no whole checkpoint on every rank"
_GPU_MEMORY = "use less GPU memory on that rank: a smaller or shorter batch, activation checkpointing, or sharding"


def first_exception(attempt: LogAttempt) -> LogConclusion | None:
    raised = _fatal_exceptions(attempt)
    if not raised:
        return None
    first = raised[0]
    same = [each for each in raised if (each.name, each.stack[-1:]) == (first.name, first.stack[-1:]) or each is first]
    same = [each for each in same if each.rank is not None] or _placed_by_exits(attempt, same)
    name = first.name.rpartition(".")[2]
    what = f"raised {name}" if name else "failed"
    message = backend_errors.gist(first.message)
    if not backend_errors.nccl_cause(first.message):
        message = shortened(message, 120)
    headline = f"crash: {who(same)} {what}" + (f": {message}" if message else "")
    notes = [] if ranks_of(same) else ["the log does not show which rank it was"]
    notes += [f"host memory ran out: {cite(each)}" for each in attempt.noted(Sign.HOST_OOM)[:1]]
    if other := next((each for each in raised if each.name != first.name), None):
        notes.append(f"{who([other])} failed too: {cite(other)}")
    after = consequences(attempt)
    help = "fix this error" + (": the other ranks only waited for that rank, or lost it" if after else "")
    if "CUDA out of memory" in first.message or name == "OutOfMemoryError":
        help = _GPU_MEMORY
    sides = [quoting(same, detail=f"{what} first", stack=first.stack), *after]
    outcome, finding = conclusion(Outcome.CRASHED, headline, sides, help, ranks_of(same), notes)
    return outcome, replace(finding, facts=Facts(error=first.name))


def _fatal_exceptions(attempt: LogAttempt) -> list[Raised]:
    """A script prints tracebacks that it caught, too. Before torch 2.3 only what follows tells them apart."""
    ending = Earliest([*attempt.stops, *attempt.waits])
    ended_by_launcher = Earliest(attempt.all(Signalled))
    signalled = {each.pid for each in attempt.all(Signalled)}
    killed = Earliest(each for each in attempt.all(Exited) if each.status < 0 and each.pid not in signalled)
    own = [each for each in attempt.all(Raised) if each.kind is ErrorKind.OWN and not ending.precedes(each)]
    own = [each for each in own if each.is_relayed or not (ended_by_launcher.precedes(each) or killed.precedes(each))]
    # A torch that stamps its watchdog's lines also marks each uncaught traceback of a rank.
    would_be_marked = any(
        each.line.speaker.rank is not None and _STAMP.match(each.line.text) for each in attempt.all(TimedOut)
    )
    is_last = [each for each in own if each.progress_after < GOES_ON and not would_be_marked]
    fatal = [each for each in own if each.is_uncaught] or [each for each in is_last if each.is_top_level]
    is_unexplained = not attempt.waits and any(each.status > 0 for each in attempt.all(Exited))
    if not fatal and is_unexplained:  # Hydra, for one, leaves out the top of the stack.
        fatal = is_last or [each for each in own if each.is_top_level][-1:]
    return sorted(fatal, key=lambda each: each.line.time) if all(each.line.time for each in fatal) else fatal


def _placed_by_exits(attempt: LogAttempt, raised: list[Raised]) -> list[Raised]:
    """A traceback without a prefix is that of a rank that exited with an error, if no other rank's could be."""
    first = raised[0]
    exits = [each for each in attempt.all(Exited) if each.status > 0 and each.rank is not None]
    exits = [each for each in exits if each.line.speaker == first.line.speaker and each.part == first.part] or exits
    others = [each for each in attempt.all(Raised) if each.kind is ErrorKind.PEER or each.is_uncaught]
    ranks = set(ranks_of(exits)) - set(ranks_of(others))
    are_all_alike = len(ranks) <= len(raised) and all(each.rank is not None or each in raised for each in others)
    if ranks and not attempt.all(TimedOut) and (len(ranks) == 1 or are_all_alike):
        return [replace(first, rank=rank) for rank in sorted(ranks)]
    return raised


def first_kill(attempt: LogAttempt) -> LogConclusion | None:
    """A process that a signal killed before anything else went wrong, or for memory, which SLURM reports late."""
    memory = [*attempt.noted(Sign.HOST_OOM), *(each for each in attempt.all(Exited) if each.out_of_memory)]
    stopped, ending = Earliest(attempt.stops), Earliest([*attempt.stops, *attempt.waits])
    failed = Earliest(each for each in attempt.all(Exited) if each.status > 0 and each.task is not None)
    exits = _kills(attempt, stopped)
    killed = [each for each in exits if not (ending.precedes(each) or failed.precedes(each) or each.out_of_memory)]
    if killed:
        return _kill_conclusion(attempt, killed, memory)
    if not any(not stopped.precedes(each) or isinstance(each, Exited) for each in memory):
        return None
    if exits:
        killed = [each for each in exits if each.status == -signal.SIGKILL and not each.out_of_memory]
        return _kill_conclusion(attempt, killed or exits, memory)
    headline = "crash: a process of the job was killed because its node ran out of host memory"
    notes = [cite(memory[0]), "the log does not show which rank it was"]
    return conclusion(Outcome.CRASHED, headline, consequences(attempt), _HOST_MEMORY, notes=notes)


def _kills(attempt: LogAttempt, stopped: Earliest) -> list[Exited]:
    """Deaths by SIGKILL or by a fault, but for those that a launcher or the scheduler meant."""
    signalled = {each.pid for each in attempt.all(Signalled)}
    exits = [each for each in attempt.all(Exited) if -each.status in (signal.SIGKILL, *_FAULTS)]
    return [each for each in exits if each.out_of_memory or not (each.pid in signalled or stopped.precedes(each))]


def _kill_conclusion(attempt: LogAttempt, killed: list[Exited], memory: Sequence[LogEvent]) -> LogConclusion:
    killed = [each for each in killed if each.status == killed[0].status]
    killed = [each for each in killed if each.rank is not None] or killed
    name = signal.Signals(-killed[0].status).name
    headline, notes = f"crash: {describe(killed)} {'were' if ranks_of(killed)[1:] else 'was'} killed", []
    if name != "SIGKILL":
        headline += f" by {name}"
        help = f"for the Python stack at the crash, set PYTHONFAULTHANDLER=1 or {RERUN}"
    elif memory:
        headline += " because the node ran out of host memory"
        help, notes = _HOST_MEMORY, [cite(each) for each in memory[:1] if each not in killed]
    else:
        headline += " by SIGKILL"
        help = "look for `Out of memory` in the node's `dmesg`, or see `sacct -j JOB -o State,MaxRSS`"
        notes = ["that is often the kernel's doing when host memory runs out, but the log does not show it"]
    sides = [quoting(killed, detail="killed first"), *consequences(attempt)]
    return conclusion(Outcome.CRASHED, headline, sides, help, ranks_of(killed), notes)


def describe(exits: list[Exited]) -> str:
    first = exits[0]
    if ranks_of(exits):
        return who(exits)
    if first.local_rank is not None:
        return f"a node's local rank {first.local_rank}"
    return "a process" if first.task is None else f"task {first.task}"


def lost_peers(attempt: LogAttempt) -> list[Raised]:
    """Exceptions about a peer that are not timeouts, and that the script did not survive."""
    timed_out = {each.line for each in attempt.all(TimedOut)}
    has_ended = bool(attempt.all(Exited))
    return [
        each
        for each in attempt.all(Raised)
        if each.kind is ErrorKind.PEER and each.line not in timed_out
        if each.is_uncaught or (each.progress_after < GOES_ON and (each.is_top_level or has_ended))
    ]


def consequences(attempt: LogAttempt) -> list[Side]:
    sides = timeout_sides(first_timeouts(attempt))[:2]
    if lost := lost_peers(attempt):
        sides.append(quoting(lost, op_of(lost[0].stack), "lost a peer"))
    return sides
