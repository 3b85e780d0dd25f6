"""Puts the attempts' conclusions together into a verdict, with the root cause first."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..format.entries import CLEAN_UP_COLLECTIVES
from ..format.launch import Outcome, Proof
from ..format.records import State
from ..model.recording import Attempt, Recording
from ..verdict.verdict import Finding, Verdict
from .attempts import conclude, hints_for, silent_findings
from .audit import disputed_ways
from .endings import notes_on_kills
from .evidence import Conclusion, Evidence
from .kept import saved_finding, with_kept_findings
from .rules.launches import judge_launches, missing_finding
from .rules.replica_drift import undecided_drifts
from .rules.stall import values_known_until
from .sampled import judge_samples
from .summary import describe_run


def judge(recording: Recording) -> Verdict:
    if recording.launches and all(launch.attachment for launch in recording.launches):
        return judge_samples(recording)
    decisive = recording.attempt
    stopped = next((launch.stopped for launch in recording.latest_launches if launch.stopped), None)
    proofs = _standing_proofs(recording)
    # Of several worlds that ran at the same time, a stop is about the one that its proof names.
    stopped_for = next(
        (each for each in recording.attempts if each.name in proofs and _is_latest(recording, each)), None
    )
    main = stopped_for or decisive
    outcome, findings, others, doubts = None, [], [], []
    hints: list[Finding] = []
    for number, attempt in enumerate(recording.attempts):
        evidence = Evidence.about(recording, attempt, stopped if attempt is main else None)
        ending, found = _judge_attempt(evidence, proofs.get(attempt.name))
        found = [replace(finding, attempt=number) for finding in found]
        if ending not in (Outcome.DEADLOCK, Outcome.CRASHED):  # Beside those, a hint would only distract.
            given = {hint.kind for hint in hints}
            hints += [replace(each, attempt=number) for each in hints_for(evidence, found) if each.kind not in given]
            doubts += undecided_drifts(evidence) + notes_on_kills(attempt)
        if attempt is main:
            outcome, findings = ending, found
        elif ending is Outcome.DEADLOCK is stopped and not proofs:  # Format 1 kept no proof.
            outcome, findings = ending, found + findings
        elif ending and attempt.world > 1:
            prefix = f"attempt {recording.place_of(attempt)}: "
            others += [replace(each, severity="warning", headline=prefix + each.headline) for each in found]
        else:  # The launch's status tells of a lone process's crash.
            others += [each for each in found if each.kind != "crash"]
    if not outcome:
        outcome, from_launches = judge_launches(recording, stopped)
        findings = from_launches + findings
    findings = with_kept_findings(recording, findings + others)
    is_explained = recording.from_dumps and any(finding.ranks == decisive.missing for finding in findings)
    if decisive.missing and outcome is not Outcome.CRASHED and not is_explained:
        findings.append(missing_finding(decisive))
    findings = [_without_false_hope(finding, main) for finding in findings]
    findings.sort(key=lambda finding: finding.severity != "error")
    hints = [_without_false_hope(hint, main) for hint in hints]
    return describe_run(Verdict(outcome.value, findings, notes=doubts, hints=hints), recording)


def _is_latest(recording: Recording, attempt: Attempt) -> bool:
    return any(launch.id in attempt.launch_ids for launch in recording.latest_launches)


def _standing_proofs(recording: Recording) -> dict[str, Proof]:
    """Each attempt's proof. With --no-stop the job goes on, and a proof falls if one of its collectives finishes."""
    proofs: dict[str, Proof] = {}
    for launch in recording.launches:
        proof = launch.proof
        for attempt in recording.attempts:
            if not proof or all(trace.name != proof.trace for trace in attempt.traces.values()):
                continue
            acted_on = launch.stopped is proof.outcome
            if _is_whole(attempt, proof) and (acted_on or _is_still_blocked(attempt, proof)):
                proofs.setdefault(attempt.name, proof)
    return proofs


def _is_whole(attempt: Attempt, proof: Proof) -> bool:
    """Whether the traces still hold what the proof points to. They may have been damaged, or copied in part."""
    marks = saved_finding(proof.finding).marks if proof.finding else []
    return all(each.rank in attempt.traces and 0 <= each.index < len(attempt.traces[each.rank].calls) for each in marks)


def _is_still_blocked(attempt: Attempt, proof: Proof) -> bool:
    for rank, count in proof.blocked:
        trace = attempt.traces.get(rank)
        if not trace or not trace.dropped_calls <= count < trace.recorded:
            return False
        later = trace.calls["state"][count - trace.dropped_calls :]
        if (
            later[0] == State.DONE
            or np.count_nonzero(later == State.DONE) > CLEAN_UP_COLLECTIVES
            or trace.exit.status == 0
        ):
            return False
    return True


def _is_superseded(proof: Proof, evidence: Evidence) -> bool:
    """A node that could not see the others saw only a stall. With their traces at hand, more may be known."""
    return proof.outcome is Outcome.STALLED and proof.had_missing_ranks and not evidence.attempt.missing


def _judge_attempt(evidence: Evidence, proof: Proof | None) -> tuple[Outcome | None, list[Finding]]:
    """The outcome that the traces alone show, which may be none, and the findings."""
    if proof and proof.finding and not _is_superseded(proof, evidence):
        began = proof.began or values_known_until(evidence.attempt)
        outcome, finding, before = Conclusion(proof.outcome, saved_finding(proof.finding), began)
    else:
        outcome, finding, before = conclude(evidence)
    silent = silent_findings(evidence, before)
    return outcome, [finding, *silent] if finding else silent


def _without_false_hope(finding: Finding, attempt: Attempt) -> Finding:
    strategy = next(filter(None, (trace.process.unfixable_strategy for trace in attempt.traces.values())), None)
    if finding.fixed_by_backend and (disputed := [key for key in finding.keys if disputed_ways(attempt, key)]):
        advice = f"log {disputed[0]!r} with the same sync_dist, reduce_fx, on_step and on_epoch on every rank"
        return replace(finding, fixed_by_backend=False, help=advice)
    if not (finding.fixed_by_backend and strategy):
        return finding
    advice = f"log and read the same keys, in one order, on every rank: the fixed backend does not support {strategy}"
    return replace(finding, fixed_by_backend=False, help=advice)
