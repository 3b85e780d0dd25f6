"""The verdict on a job that was only looked at from outside, with `ranktrace attach`."""

from __future__ import annotations

from ..format.launch import Outcome
from ..frameworks.purposes import classify_stack
from ..model.recording import Recording
from ..sources.sampled_stacks import observe
from ..verdict.rank_names import name_ranks
from ..verdict.verdict import Verdict
from .rules.sampled_stall import MOST_SIDES, OutOfSight, group_alike, sampled_stall
from .wording import plural, verb


def judge_samples(recording: Recording) -> Verdict:
    attachments = [launch.attachment for launch in recording.launches if launch.attachment]
    found = [rank for attachment in attachments for rank in attachment.ranks]
    observations = [seen for attachment in attachments for seen in observe(attachment, classify_stack)]
    world = max(*(attachment.world for attachment in attachments), *(each.rank + 1 for each in found))
    absent = sorted(set(range(world)) - {each.rank for each in found})
    is_one_node = any(attachment.is_one_node for attachment in attachments)
    lacking = OutOfSight(ended=absent if is_one_node else [], unseen=[] if is_one_node else absent)
    unread = [each.rank for each in found if not each.samples]
    finding = sampled_stall(observations, lacking)

    notes = []
    if not finding:
        notes += [f"most often, {group.is_doing}" for group in group_alike(observations)[:MOST_SIDES]]
    if ended := [each.rank for each in found if each.ended]:
        notes.append(f"{name_ranks(ended)} ended while being sampled")
    if unread:
        notes.append(f"py-spy could not read the stack of {name_ranks(unread)}")
    if lacking.ended:
        notes.append(f"{verb(lacking.ended, 'is', 'are')} no longer running")
    if lacking.unseen:
        notes.append(f"{verb(lacking.unseen, 'was', 'were')} not found: attach sees only the ranks of its own node")
    notes += [note for launch in recording.launches for note in launch.notes]

    seconds = max(attachment.seconds for attachment in attachments)
    sampled = f"{plural(len(observations), 'rank')} sampled for {seconds:.0f} s"
    backends = sorted({each.backend for each in found} - {""})
    return Verdict(
        outcome=(Outcome.STALLED if finding else Outcome.UNKNOWN).value,
        findings=[finding] if finding else [],
        summary=f"{sampled}, 1 finding" if finding else f"{sampled}: the ranks move, and none stays in one collective",
        notes=list(dict.fromkeys(notes)),
        ranks=world,
        missing_ranks=sorted(absent + unread),
        backend=backends[-1] if backends else "",
        device="cuda" if any(each.on_gpu for each in found) else "cpu" if backends else "",
        trace_complete=False,
    )
