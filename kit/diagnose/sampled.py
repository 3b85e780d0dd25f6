"""The stacks that `ranktrace attach` sampled, as a source. They show where the ranks are, and prove nothing."""

from __future__ import annotations

from ..format.launch import Outcome
from ..format.samples import SampledRank
from ..frameworks.purposes import classify_stack
from ..model.recording import Recording
from ..sources.paths import Inputs
from ..sources.sampled_stacks import observe, sampled_attempt
from ..verdict.rank_names import name_ranks
from ..verdict.verdict import Verdict
from .rules.sampled_stall import MOST_SIDES, OutOfSight, group_alike, sampled_stall
from .source import Source
from .wording import plural, verb


class SampleSource(Source):
    name = "attach"
    has_collectives = False

    @classmethod
    def read(cls, inputs: Inputs) -> Source | None:
        run = inputs.run
        if not run or not all(launch.attachment for launch in run.launches):
            return None
        inputs.run = None
        run.attempts = [sampled_attempt(run.launches, classify_stack)]
        return cls(inputs.paths, run)

    def judge(self) -> Verdict:
        return judge_samples(self.recording)


def judge_samples(recording: Recording) -> Verdict:
    attachments = recording.attachments
    found = [rank for attachment in attachments for rank in attachment.ranks]
    observations = [seen for attachment in attachments for seen in observe(attachment, classify_stack)]
    world = max(*(attachment.world for attachment in attachments), *(sampled.rank + 1 for sampled in found))
    absent = sorted(set(range(world)) - {sampled.rank for sampled in found})
    is_one_node = any(attachment.is_one_node for attachment in attachments)
    lacking = OutOfSight(ended=absent if is_one_node else [], unseen=[] if is_one_node else absent)
    finding = sampled_stall(observations, lacking)

    notes = [] if finding else [f"most often, {group.is_doing}" for group in group_alike(observations)[:MOST_SIDES]]
    notes += _limits(found, lacking) + [note for launch in recording.launches for note in launch.notes]

    seconds = max(attachment.seconds for attachment in attachments)
    watched = f"{plural(len(observations), 'rank')} sampled for {seconds:.0f} s"
    backends = sorted({sampled.backend for sampled in found} - {""})
    return Verdict(
        outcome=(Outcome.STALLED if finding else Outcome.UNKNOWN).value,
        findings=[finding] if finding else [],
        summary=f"{watched}, 1 finding" if finding else f"{watched}: the ranks move, and none stays in one collective",
        notes=list(dict.fromkeys(notes)),
        ranks=world,
        missing_ranks=sorted(absent + [sampled.rank for sampled in found if not sampled.samples]),
        backend=backends[-1] if backends else "",
        device="cuda" if any(sampled.on_gpu for sampled in found) else "cpu" if backends else "",
        trace_complete=False,
    )


def _limits(found: list[SampledRank], lacking: OutOfSight) -> list[str]:
    limits = []
    if ended := [sampled.rank for sampled in found if sampled.ended]:
        limits.append(f"{name_ranks(ended)} ended while being sampled")
    if unread := [sampled.rank for sampled in found if not sampled.samples]:
        limits.append(f"py-spy could not read the stack of {name_ranks(unread)}")
    if lacking.ended:
        limits.append(f"{verb(lacking.ended, 'is', 'are')} no longer running")
    if lacking.unseen:
        limits.append(f"{verb(lacking.unseen, 'was', 'were')} not found: attach sees only the ranks of its own node")
    return limits
