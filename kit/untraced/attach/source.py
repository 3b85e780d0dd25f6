"""The stacks that `ranktrace attach` sampled, as a source. They show where the ranks are, and prove nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from ...diagnose.source import Source
from ...diagnose.wording import (
    distinct,
    is_in_loop_itself,
    library_call,
    most_telling,
    plural,
    reader_of,
    stack_places,
    verb,
)
from ...format.launch import Outcome
from ...format.samples import SampledRank
from ...frameworks.lookup import starts_the_loop
from ...model.recording import Recording
from ...reader.inputs import Inputs
from ...verdict.kinds import STALL
from ...verdict.rank_names import name_ranks
from ...verdict.verdict import Finding, Mark, Place, Side, Verdict
from .observations import Observation, observe, sampled_attempt, world_of
from .stack_waits import BACKWARD, EARLIER_OP, MEETING, waits_for_workers

_MOST_SIDES = 8
_PROVE_IT = "run the job under ranktrace run, which proves a deadlock and shows where the ranks first differed"
_DETAILS = {
    BACKWARD: "DDP waits here for its all_reduce of the gradients",
    EARLIER_OP: "for an operation that was issued earlier",
}
_HELD = {"stopped": "stopped by a signal", "tracing-stop": "stopped by a debugger", "disk-sleep": "waiting for I/O"}


class SampleSource(Source):
    name = "attach"
    has_collectives = False

    @classmethod
    def read(cls, inputs: Inputs) -> Source | None:
        run = inputs.run
        if not run or not all(launch.attachment for launch in run.launches):
            return None
        inputs.run = None
        run.attempts = [sampled_attempt(run.launches)]
        return cls(inputs.paths, run)

    def judge(self) -> Verdict:
        return _judge(self.recording)


def _judge(recording: Recording) -> Verdict:
    attachments = recording.attachments
    found = [rank for attachment in attachments for rank in attachment.ranks]
    observations = [seen for attachment in attachments for seen in observe(attachment)]
    world = world_of(attachments)
    absent = sorted(set(range(world)) - {sampled.rank for sampled in found})
    is_one_node = any(attachment.is_one_node for attachment in attachments)
    lacking = OutOfSight(ended=absent if is_one_node else [], unseen=[] if is_one_node else absent)
    finding = _stall(observations, lacking)

    notes = [] if finding else [f"most often, {group.is_doing}" for group in _group_alike(observations)[:_MOST_SIDES]]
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


@dataclass(frozen=True)
class AlikeRanks:
    """Ranks on the same lines, shown by the first."""

    seen: Observation
    ranks: list[int]

    @property
    def places(self) -> list[Place]:
        site = self.seen.site
        note = "is here" if not self.seen.op else "read here" if site.level == "epoch" else "waits here"
        if is_in_loop_itself(site):
            return distinct(stack_places(site.stack, self.ranks, "called from here"))[:1]
        # The lines that started the Trainer are the same for every rank.
        start = max((depth for depth, frame in enumerate(site.stack) if starts_the_loop(frame)), default=0)
        return distinct(stack_places(site.stack[start:], self.ranks, note))

    @property
    def is_doing(self) -> str:
        """ "rank 0 is reducing 'loss'", or "ranks 1, 2 are in barrier at train.py:9"."""
        seen, subject = self.seen, verb(self.ranks, "is", "are")
        at = f" at {self.places[0].label}" if self.places else ""
        if seen.op == MEETING:
            return f"{subject} waiting at a meeting point"
        if seen.op:
            purpose = seen.site.purpose
            if purpose.kind == "script":
                return f"{subject} in {seen.op}{at}"
            return f"{subject} {purpose.doing}{'' if seen.site.key or is_in_loop_itself(seen.site) else at}"
        if waits_for_workers(seen.site.stack):
            return f"{subject} waiting for a batch from the data loader{at}"
        return f"{subject} outside any collective{',' if at else ''}{at}"


@dataclass(frozen=True)
class OutOfSight:
    """The ranks that gave no stack."""

    ended: list[int]
    unseen: list[int]  # on other nodes, as far as is known


def _group_alike(observations: list[Observation]) -> list[AlikeRanks]:
    """Groups ranks that are on the same lines. Groups that wait come first, the largest before the others."""
    groups: dict[Hashable, AlikeRanks] = {}
    for seen in sorted(observations, key=lambda seen: seen.rank):
        likeness = seen.op, seen.site.purpose, seen.site.user_frames, seen.moved, _held(seen)
        groups.setdefault(likeness, AlikeRanks(seen, [])).ranks.append(seen.rank)
    return sorted(groups.values(), key=lambda group: (not group.seen.waits, -len(group.ranks)))


def _stall(observations: list[Observation], lacking: OutOfSight) -> Finding | None:
    """Some rank stayed in one collective, or none moved at all."""
    groups = _group_alike(observations)
    waiting = [group for group in groups if group.seen.waits]
    others = [group for group in groups if not group.seen.waits]
    if not groups or (not waiting and any(group.seen.moved for group in groups)):
        return None
    headline, odd, advice = _explain(waiting, others, lacking)
    # The ranks that hold up the rest are the last to be left out.
    shown = (others + waiting[:0:-1])[: _MOST_SIDES - 1] + waiting[:1]
    workers = _worker_sides(observations)
    keys = list(dict.fromkeys(group.seen.site.key for group in waiting if group.seen.site.key))
    if keys and len(waiting) > 1:
        advice = f"if only some ranks log or read {keys[0]!r}, --fix cures that; to be sure, {_PROVE_IT}"
    notes = _notes(observations, bool(waiting))
    if left_out := [rank for group in groups if group not in shown for rank in group.ranks]:
        notes.append(f"there is no room here for {name_ranks(left_out)}")
    return Finding.of(
        STALL,
        f"stall: {headline}",
        keys=keys,
        places=most_telling(*(side.places for side in workers), *(group.places for group in shown)),
        help=advice,
        ranks=odd,
        sides=sorted([*map(_side, shown), *workers], key=lambda side: side.ranks[0]),
        notes=notes,
        marks=[Mark(rank, 0, "blocked") for group in waiting for rank in group.ranks],
    )


def _explain(waiting: list[AlikeRanks], others: list[AlikeRanks], lacking: OutOfSight) -> tuple[str, list[int], str]:
    """The headline, the odd ones out, and the help."""
    if not waiting:
        said = " while ".join(group.is_doing for group in others[:2])
        return f"no rank moves: {said}", [], "see whether that code is slow or stuck"
    first = waiting[0]
    if others:
        # A rank that goes from one collective to the next is not outside them.
        outside = [group for group in others if not group.seen.op] or others
        said = outside[0].is_doing if not outside[0].seen.op else verb(outside[0].ranks, "moves on", "move on")
        odd = sorted(rank for group in outside for rank in group.ranks)
        advice = f"see whether {verb(odd, 'is', 'are')} slow, stuck or past that collective; to be sure, {_PROVE_IT}"
        return f"{first.is_doing} while {said}", odd, advice
    if len(waiting) > 1:
        fewer = [rank for group in waiting[1:] for rank in group.ranks]
        advice = f"make every rank issue the same collectives in the same order; to find the line, {_PROVE_IT}"
        odd = sorted(fewer) if len(fewer) < len(first.ranks) else []
        return f"{first.is_doing} while {waiting[1].is_doing}", odd, advice
    if lacking.ended:
        ended = verb(lacking.ended, "has", "have")
        return f"{first.is_doing}, and {ended} ended", lacking.ended, "see the job's output for how that came about"
    if lacking.unseen:
        headline = f"{first.is_doing}, and {name_ranks(lacking.unseen)} cannot be seen from here"
        return headline, lacking.unseen, "run ranktrace attach on the job's other nodes too"
    advice = f"one line can stand for different steps, groups or sizes, or for a slow network: {_PROVE_IT}"
    return f"{first.is_doing}, and no rank was seen anywhere else", [], advice


def _side(group: AlikeRanks) -> Side:
    seen, site = group.seen, group.seen.site
    if seen.op:
        reader = reader_of(site)
        doing = "" if site.purpose.kind == "script" else site.purpose.doing
        details = [_DETAILS.get(seen.op, doing), reader and f"read by {reader}"]
    else:
        details = [library_call(site.stack)]
    detail = ", ".join(filter(None, [*details, _held(seen)]))
    return Side(group.ranks, seen.op or ("running" if seen.moved else "blocked"), site.hook, detail, group.places[:3])


def _worker_sides(observations: list[Observation]) -> list[Side]:
    """Idle workers have no line of the user's."""
    places: dict[Hashable, list[Place]] = defaultdict(list)
    for seen in observations:
        for stack in seen.workers:
            own = stack_places(stack, [seen.rank], "a data loader worker is here")
            places[tuple((place.file, place.line) for place in own)] += own
    merged = [distinct(same) for same in places.values() if same]
    return [Side(own[0].ranks, "worker", "", "a data loader worker", own[:3]) for own in merged[:3]]


def _held(seen: Observation) -> str:
    statuses = {sample.status for sample in seen.sampled.samples}
    return _HELD.get(statuses.pop(), "") if len(statuses) == 1 else ""


def _notes(observations: list[Observation], has_waiters: bool) -> list[str]:
    notes = ["stacks are no proof of a deadlock: a slow rank looks the same"]
    if has_waiters and (moving := [seen.rank for seen in observations if seen.moved]):
        notes.append(f"{verb(moving, 'is', 'are')} still running, and may be slow, or in a loop that never ends")
    if on_gpu := [seen.rank for seen in observations if seen.sampled.on_gpu and not seen.op and not seen.moved]:
        notes.append(
            f"{name_ranks(on_gpu)} may be waiting for an earlier collective: "
            "with NCCL, a rank blocks only where it next needs its GPU, as in item()"
        )
    return notes
