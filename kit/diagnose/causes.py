"""Puts a name to a divergence: what one rank did that the other did not, what to do, and whether the fix cures it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..format.moment import Stage
from ..frameworks.purposes import cures_for, outermost_call
from ..model import purposes
from ..model.collective import POINT_TO_POINT, Collective, Communicator
from ..model.recording import Attempt
from ..model.trace import Trace
from ..verdict.verdict import name_ranks
from .audit import disputed_ways
from .disagreements import requirement
from .divergence import earlier_in_program, fork_of
from .guards import GuardedCall, guard_of, surely_guarded
from .rank_sets import Cause, RankSet
from .short_loops import shorter_loop
from .split_models import different_modules, different_schedules
from .steering import flag_on_some_ranks, monitor_on_some_ranks, validates_at_other_steps
from .wording import doing, or_the_fix, payload, place, reader_of, verb

_SAME_ORDER = "make every rank of the group issue the same collectives in the same order"
_EVERY_STEP = (
    "make every rank reduce gradients in the same steps, from a loss that uses every parameter: "
    "to skip a batch use 0 times their sum, and if some go unused {unused}"
)
_OWN_HANDLER = (
    "Lightning's SIGTERM handler broadcasts from wherever the signal finds a rank: "
    "replace it with signal.signal in on_train_start, by one that issues no collective"
)
_HELP_FOR_SKIPPED = {
    "metric": "call compute() on every rank and use its result on one, or make the metric with sync_on_compute=False",
    "checkpoint": "save the checkpoint from every rank",
    "model": "run this forward pass on every rank, or put the model in eval mode first",
    "script": "make every rank of the group reach this call, or none: look for a branch that differs by rank",
}
_SAME_KEYS = "log the same keys on every rank, in the same order"
_MESSAGES = "give each send a receive with the same tag, and do not let both ends block in one first"


def name_cause(first: RankSet, second: RankSet, extra: Collective | None) -> Cause:
    both = _contrast(first, second)
    for rank_set in (first, second):
        if rank_set.collective and rank_set.collective.purpose == purposes.SIGNAL:
            return Cause(both, _OWN_HANDLER, rank_set)
    ours, theirs = first.collective, second.collective
    guarded = surely_guarded(first, second) if _can_have_skipped(ours, theirs, first.trace.world) else None
    rules = [flag_on_some_ranks, monitor_on_some_ranks, *([] if guarded else [shorter_loop]), validates_at_other_steps]
    for rule in rules:
        if cause := rule(first, second) or rule(second, first):
            return cause
    culprit = guarded or _culprit(first, second, extra)
    if not guarded:
        if any(each and each.purpose.is_schedule for each in (ours, theirs)):
            return different_schedules(first, second) or _stages_out_of_step(first, second, both)
        if any(each and each.op in POINT_TO_POINT for each in (ours, theirs)):
            return Cause(both, _MESSAGES)
        if cause := different_modules(first, second, culprit, both):
            return cause
        if ours and theirs and not extra and (cause := _different_arguments(first, second, ours, theirs)):
            return cause
    if not culprit or not culprit.collective:
        logging = first.kind == second.kind == "log"
        return Cause(both, or_the_fix(_SAME_KEYS) if logging else _SAME_ORDER, None, logging)
    return _skipped(culprit, culprit.collective, second if culprit is first else first, both)


def _can_have_skipped(ours: Collective | None, theirs: Collective | None, world: int) -> bool:
    """Sends, receives and subgroups are under tests of the rank by design, unless a framework issues them."""
    issued = [each for each in (ours, theirs) if each and each.purpose.kind != "meeting"]
    if any(each.purpose.cure for each in issued):
        return True
    on_whole_world = all(len(each.communicator.ranks) == world and each.op not in POINT_TO_POINT for each in issued)
    return on_whole_world and len({each.communicator for each in issued}) == 1


def _contrast(first: RankSet, second: RankSet) -> str:
    """What each is doing and, where that reads the same, what tells the two apart."""
    ours, theirs, here, there = first.collective, second.collective, "", ""
    if ours and theirs and doing(ours) == doing(theirs):
        lines = fork_of(ours.site, theirs.site)
        if ours.communicator != theirs.communicator:
            here, there = _tell_apart(ours.communicator, theirs.communicator)
        elif lines and lines[0].user:
            here, there = (f"on line {each.line}" for each in lines)
        else:
            details = [(each.where, each.op, payload(each), _caller(each)) for each in (ours, theirs)]
            differing = next((pair for pair in zip(*details, strict=True) if pair[0] != pair[1]), ("", ""))
            here, there = (f"({each})" if each else "" for each in differing)
    return f"{first.is_doing} {here}".rstrip() + f" while {second.is_doing} {there}".rstrip()


def _caller(collective: Collective) -> str:
    outside = (frame for frame in reversed(collective.site.stack) if "/torch/" not in frame.file)
    return next((f"from {frame.function}" for frame in outside), "")


def _stages_out_of_step(first: RankSet, second: RankSet, both: str) -> Cause:
    inside = [each for each in (first, second) if each.collective and each.collective.purpose.is_schedule]
    if len(inside) == 1 and inside[0].collective:
        return _skipped(inside[0], inside[0].collective, second if inside[0] is first else first, both)
    same = cures_for(first.trace, second.trace).same_schedule
    return Cause(both, f"{same}, and call step() and eval() on every stage in the same order")


def _tell_apart(first: Communicator, second: Communicator) -> tuple[str, str]:
    if first.name == second.name and first.backend != second.backend:
        return f"on {first.backend}", f"on {second.backend}"
    return f"in group {first.name}", f"in group {second.name}"


def _culprit(first: RankSet, second: RankSet, extra: Collective | None) -> RankSet | None:
    ours, theirs = first.collective, second.collective
    # The backend's waits follow the loops, so it is the other rank that is out of step.
    if not ours or first.kind == "meeting":
        return second
    if not theirs or second.kind == "meeting":
        return first
    # Two ranks that swapped two collectives align either way, so the program's order goes first where it is sure.
    earlier, is_sure = earlier_in_program(ours, theirs)
    extra = earlier if is_sure else extra or earlier
    return None if extra is None else first if extra.rank == ours.rank else second


def _skipped(culprit: RankSet, extra: Collective, other: RankSet, both: str) -> Cause:
    others = name_ranks(other.ranks)
    when = f" ({extra.moment})" if str(extra.moment) else ""
    ending = None if other.collective else other.trace.exit.failure
    left_in_a_hook = ending and ending.where and extra.moment.stage != Stage.NONE
    guard = guard_of(culprit, other)
    starts_a_run = extra.moment.run > int(other.trace.calls["run"].max(initial=0))
    in_gradients = extra.purpose == purposes.GRADIENTS and not left_in_a_hook
    if in_gradients or (culprit.kind == "log" and _skipped_gradients_too(extra, other)):
        step = f" in step {extra.moment.step}" if extra.moment.step else ""
        epoch = f" of epoch {extra.moment.epoch}" if step and extra.moment.epoch >= 0 else ""
        op = "reduce-scatter" if extra.op == "reduce_scatter" else "all-reduce"
        headline = f"{others} ran no gradient {op}{step}{epoch}"
        if extra.op == "unseen":
            headline = f"{others} reduced gradients in fewer steps than {name_ranks(culprit.ranks)}"
        earlier = _gradient_calls(other.trace)[-1:]
        also = other.trace.collective(earlier[0]) if len(earlier) else None
        notes = _logging_notes(culprit, extra, other, when)
        advice = _EVERY_STEP.format(unused=cures_for(other.trace).unused)
        advice = purposes.BACKWARD_SHARDS.cure if extra.op == "reduce_scatter" else advice
        return Cause(headline, advice, culprit, notes=notes, also=also, blames_other=True)
    if culprit.kind == "log" and other.collective and not starts_a_run:
        awaits_reader = other.kind == "script" and other.collective.site.hook == extra.site.hook
        if awaits_reader and reader_of(extra.site) == "the script" and not _logs(other, extra.site.key):
            # The fixed backend would wait for the other rank to log the key or leave the hook, and it does neither.
            return Cause(both, f"log {extra.site.key!r} on every rank, or without sync_dist=True", culprit)
        advice = or_the_fix(_logging_edit(extra, other))
        return Cause(both, advice, culprit, True, _logging_notes(culprit, extra, other, when))
    cause = _skipped_call(culprit, extra, other, both, guard, starts_a_run)
    if not guard:
        return cause
    note = f"whether a rank runs `{guard.call.source:.100}` depends on {guard.text}"
    return replace(cause, notes=[note], places=[place(guard.call, culprit.ranks, "called under a condition here")])


def _skipped_call(
    culprit: RankSet, extra: Collective, other: RankSet, both: str, guard: GuardedCall | None, starts_a_run: bool
) -> Cause:
    others, is_sure = name_ranks(other.ranks), bool(guard and guard.is_sure)
    call = outermost_call(guard.below) if guard and not extra.site.metric else None
    if starts_a_run and not call:
        advice = "call it on every rank, or give this rank a Trainer of its own with devices=1"
        return Cause(f"{name_ranks(culprit.ranks)} started a Trainer's run that {others} skipped", advice, culprit)
    is_doing = culprit.is_doing
    if call and call != extra.purpose:
        is_doing = f"{verb(culprit.ranks, 'is', 'are')} {call.doing}"
    cure = (call or extra.purpose).cure
    if not cure and extra.purpose in (purposes.BUFFERS, purposes.DDP_FORWARD):
        unwrap = cures_for(culprit.trace).unwrap
        cure = f"unwrap the model for a forward pass on one rank, with {unwrap}, or run the pass on every rank"
    elif not cure and is_sure and culprit.kind != "metric":
        cure = "call it on every rank, outside the condition"
    if not other.collective:
        advice = cure or _HELP_FOR_SKIPPED.get(culprit.kind, "")
        if not advice or (culprit.kind == "framework" and not is_sure):
            advice = "make every rank go on to the end, or stop them all together"
        return Cause(f"{is_doing}, but {other.is_doing}", advice, culprit, blames_other=not is_sure)
    advice = cure or _HELP_FOR_SKIPPED.get(culprit.kind, _SAME_ORDER)
    if not is_sure and (other.kind == "script" or (culprit.kind == "framework" and other.kind != "meeting")):
        # Two branches of the script are as likely as a call that one rank skipped.
        return Cause(both, advice if cure or culprit.kind != "script" else _SAME_ORDER, culprit)
    return Cause(f"{is_doing}, which {others} skipped", advice, culprit)


def _logging_edit(extra: Collective, other: RankSet) -> str:
    site = extra.site
    if not site.key:
        return _SAME_KEYS
    if not (reader := reader_of(site)) or not _logs(other, site.key):
        return f"log {site.key!r} on every rank at this point, or without sync_dist=True"
    if reader == "the script":
        return "read trainer.callback_metrics on every rank, and keep only the use of the value under the condition"
    hook = site.hook or "the hook that follows"
    return f"read self.trainer.callback_metrics on every rank at the start of {hook}, or pass enable_progress_bar=False"


def _gradient_calls(trace: Trace) -> np.ndarray:
    reduces_gradients = np.array([site.purpose == purposes.GRADIENTS for site in trace.sites], bool)
    return np.flatnonzero(reduces_gradients[trace.calls["site"]])


def _skipped_gradients_too(extra: Collective, other: RankSet) -> bool:
    """Whether the other rank has left this step without the gradient reduction that each of its earlier ones had."""
    moment, trace = extra.moment, other.trace
    if moment.stage != Stage.TRAIN or not moment.current_step or not other.collective:
        return False
    if other.moment.current_step == moment.step and other.moment.epoch == moment.epoch:
        return False
    calls = trace.calls[_gradient_calls(trace)]
    steps = set(calls["step"][(calls["run"] == moment.run) & (calls["epoch"] == moment.epoch)].tolist())
    # Under gradient accumulation earlier steps go without too, and then nothing is known.
    return moment.step > 1 and moment.step not in steps and steps >= {max(moment.step - 2, 1), moment.step - 1}


def _logs(rank_set: RankSet, name: str) -> bool:
    return any(key.name == name for key in rank_set.trace.keys)


def _logging_notes(culprit: RankSet, extra: Collective, other: RankSet, when: str) -> list[str]:
    site = extra.site
    if not site.key:
        return []
    if reader_of(site) and _logs(other, site.key):
        return [
            "an epoch value is reduced by whoever reads it first, so a read on some ranks only is a collective there"
        ]
    if disputed_ways(Attempt({each.trace.rank: each.trace for each in (culprit, other)}), site.key):
        return [f"the ranks log {site.key!r} with different options"]
    return [f"{name_ranks(other.ranks)} did not log {site.key!r} with sync_dist=True at this point{when}"]


def _different_arguments(first: RankSet, second: RankSet, ours: Collective, theirs: Collective) -> Cause | None:
    if (ours.op, ours.purpose, ours.communicator) != (theirs.op, theirs.purpose, theirs.communicator):
        return None
    if payload(ours) == payload(theirs) and requirement(ours) == requirement(theirs) and ours.op != "all_to_all":
        return None
    what = ours.op + ("" if first.kind == "script" else f" ({doing(ours)})")
    has = "" if ours.op == "all_to_all" else "has "
    headline = (
        f"{what} {has}{payload(ours)} on {name_ranks(first.ranks)}, but {payload(theirs)} on {name_ranks(second.ranks)}"
    )
    if first.kind == "log" and not ours.site.metric:
        return Cause(headline, or_the_fix("log the value as a float on every rank"), None, True, sized=True)
    advice = "pass the same element count, dtype and root on every rank: pad the tensors, or use all_gather_object"
    if ours.site.metric:
        advice = "update the metric on every rank, so that its states have the same dtype and dimensions everywhere"
    elif ours.purpose.size_cure:
        advice = ours.purpose.size_cure
    elif first.kind in ("gradients", "model", "framework"):
        advice = "build the same model on every rank, and use the same parameters in each step"
    return Cause(headline, advice, sized=True)
