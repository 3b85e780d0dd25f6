"""Jobs that never started, that were ended from outside, or whose log shows only that they failed."""

from __future__ import annotations

import shlex
import signal

from ...format.launch import Outcome
from ...model.job_log import GOES_ON, ErrorKind, Exited, LogAttempt, Raised, Sign, Signalled
from ...verdict.verdict import name_ranks
from .crashes import describe, lost_peers
from .order import Earliest, stops
from .quotes import (
    ADD_OTHER_NODES,
    FIND_OUT,
    RERUN,
    LogConclusion,
    at,
    cite,
    conclusion,
    network_notes,
    op_of,
    quoting,
    ranks_of,
    who,
)


def own_verdict(attempt: LogAttempt) -> LogConclusion | None:
    """ranktrace has saved much more than the log holds."""
    verdicts = [each for each in attempt.noted(Sign.OWN_VERDICT) if each.details[0] not in ("completed", "unknown")]
    if not verdicts:
        return None
    outcome, folders = Outcome(verdicts[-1].details[0]), attempt.noted(Sign.OWN_FOLDER)
    folder = shlex.quote(folders[-1].details[0]) if folders else "FOLDER"
    headline = f"ranktrace traced this job, and its verdict was {outcome}"
    help = f"read the lines above {at(verdicts[-1])}, or run `ranktrace diagnose {folder}`"
    return conclusion(outcome, "traced", headline, [], help, notes=[cite(verdicts[-1])])


def never_started(attempt: LogAttempt) -> LogConclusion | None:
    counts = attempt.noted(Sign.JOINED)
    fatal = {each.line for each in lost_peers(attempt)} | {
        each.line for each in attempt.all(Raised) if each.is_top_level
    }
    # A client that timed out tries again, and an exit barrier's timeout is only logged.
    timeouts = [each for each in attempt.noted(Sign.STORE_TIMEOUT) if each.line in fatal or attempt.all(Exited)]
    reports = [
        each for each in counts or timeouts if each.progress_after < GOES_ON or each.line.speaker.rank is not None
    ]
    if not reports:
        return None
    headline = "stall: the rendezvous timed out, because not every process joined it"
    if counts:
        joined, size = reports[0].details
        by_nodes = "clients" in reports[0].line.text and any(
            each.line is reports[0].line for each in attempt.noted(Sign.LAUNCHER)
        )
        headline = (
            f"stall: only {joined} of {size} {'nodes' if by_nodes else 'processes'} joined the rendezvous in time"
        )
    elif reports[0].line.progress:
        headline = "stall: a wait for another process to join at the store timed out"
    help = "check that every node starts, with the same world size and master address, and can reach that port"
    notes = [cite(reports[0]), "the log does not show which are missing"]
    return conclusion(Outcome.STALLED, "stall", headline, [], help, notes=notes)


def stuck_watchdog(attempt: LogAttempt) -> LogConclusion | None:
    if stuck := attempt.noted(Sign.STUCK_WATCHDOG):
        headline = f"stall: NCCL's watchdog was itself blocked on {who(stuck)}, as by a CUDA call that never returns"
        notes = ["that names no collective, and a rank that only waited can print it too"]
        return conclusion(Outcome.STALLED, "stall", headline, [quoting(stuck)], FIND_OUT, notes=notes)
    if waited := [each for each in attempt.noted(Sign.WAITED) if not lost_peers(attempt)]:
        headline = "stall: a collective timed out or failed, but the lines that say which are not here"
        return conclusion(Outcome.STALLED, "stall", headline, [quoting(waited)], f"diagnose the whole log; or {RERUN}")
    return None


def cancelled(attempt: LogAttempt) -> LogConclusion | None:
    """SLURM cancelled the job and gave a reason. Without one, srun may only be clearing up after a failed task."""
    lines = [each for each in attempt.noted(Sign.CANCELLED) if each.details[0]]
    if not lines:
        return None
    reason, notes = lines[0].details[0].strip().lower(), [cite(lines[0])]
    if reason == "time limit":
        notes.append("the log does not show whether the job was hung or only needed longer")
        help = f"if it was still training, ask for more time; if not, {RERUN}, which ends a deadlock at once"
        return conclusion(
            Outcome.TIMEOUT, "timeout", "timeout: SLURM ended the job at its time limit", [], help, notes=notes
        )
    if reason == "node failure":
        headline, help = (
            "crash: SLURM ended the job after a node failure",
            "see `sacct -j JOB` and `sinfo -R` for the node",
        )
        return conclusion(Outcome.CRASHED, "crash", headline, [], help, notes=notes)
    headline = f"interrupted: SLURM cancelled the job, due to {reason}"
    return conclusion(Outcome.INTERRUPTED, "interrupted", headline, [], "resume it from a checkpoint", notes=notes)


def lost_a_peer(attempt: LogAttempt) -> LogConclusion | None:
    stopped = Earliest(stops(attempt))
    if not (lost := [each for each in lost_peers(attempt) if not stopped.precedes(each)]):
        return None
    exits = attempt.all(Exited)
    alive = [each for each in exits if each.was_terminated]
    gone = attempt.held - set(ranks_of([*lost_peers(attempt), *alive]))
    # Older summaries do not say which ranks were still there to be ended.
    unnamed = {each.pid for each in attempt.all(Signalled)} - {each.pid for each in exits}
    is_plain = exits and not unnamed and not attempt.has_gaps and all(each.rank is not None for each in lost)
    gone = gone if is_plain and len(gone) == 1 and not attempt.missing else set()
    ending = f"{name_ranks(gone)} had probably left" if gone else "the log does not show which peer, or why"
    headline = f"crash: {who(lost)} lost the connection to a peer; {ending}"
    notes = network_notes(attempt)
    notes.append("a peer that crashed, was killed or finished early has this effect, and so does a network fault")
    sides = [quoting(lost, op_of(lost[0].stack), "lost a peer", lost[0].stack)]
    return conclusion(Outcome.CRASHED, "crash", headline, sides, ADD_OTHER_NODES, gone, notes)


def failed_silently(attempt: LogAttempt) -> LogConclusion | None:
    stopped = Earliest([*stops(attempt), *(each for each in attempt.all(Raised) if each.kind is ErrorKind.SIGNAL)])
    exits = [
        each for each in attempt.all(Exited) if each.status and not each.was_terminated and not stopped.precedes(each)
    ]
    if not exits:
        return None
    first = exits[0]
    same = [each for each in exits if each.status == first.status and each.rank is not None] or [first]
    how = f"exited with status {first.status}" if first.status > 0 else f"ended on signal {-first.status}"
    # Those two are also how a rank ends that only waited, so they blame it only if its last words would be here.
    is_plain = first.status not in (1, -signal.SIGABRT) or (first.status == 1 and first.line.progress > 0)
    is_plain = is_plain and not attempt.has_gaps and not attempt.missing
    headline = f"crash: {describe(same)} {how}, and the log does not show why"
    notes = [] if is_plain else ["it may only have waited for another rank, or lost one"]
    help = f"give ranktrace diagnose the ranks' own output too, if that went to other files; or {RERUN}"
    return conclusion(
        Outcome.CRASHED, "crash", headline, [quoting(same)], help, ranks_of(same) if is_plain else (), notes
    )


def interrupted(attempt: LogAttempt) -> LogConclusion | None:
    raised = [
        each
        for each in attempt.all(Raised)
        if each.kind is ErrorKind.SIGNAL and (each.is_uncaught or each.is_top_level)
    ]
    signs = [*attempt.noted(Sign.CANCELLED), *attempt.noted(Sign.SIGNAL), *raised]
    signs += [each for each in attempt.all(Exited) if each.was_terminated]
    if not signs:
        return None
    sides = [quoting([each], op_of(each.stack), "was here", each.stack) for each in raised if each.rank is not None]
    headline = "interrupted: the job was cancelled, or sent a signal"
    notes = [cite(signs[0]), "the log shows no failure before that, nor whether the job was hung"]
    return conclusion(Outcome.INTERRUPTED, "interrupted", headline, sides, f"if it was hung, {RERUN}", notes=notes)
