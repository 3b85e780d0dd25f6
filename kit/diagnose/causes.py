"""Puts a name to a parting: what one rank did that the other did not, what to do, and whether the fix cures it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..trace import layout, purposes
from ..trace.model import POINT_TO_POINT, Collective, Moment, Trace
from .pairing import requirement
from .parting import earlier_in_program, fork_of
from .verdict import name_ranks
from .wording import USE_THE_FIX, doing, payload, plural, reader_of, verb

_SAME_ORDER = "make every rank of the group issue the same collectives in the same order"
_EVEN_BATCHES = "give every rank the same number of batches: pad or trim the shards, or limit the steps"
_EVERY_STEP = (
    "make every rank run backward in every step, on a loss that depends on the parameters; "
    "to skip a batch, use 0 times their sum"
)
_HELP_FOR_SKIPPED = {
    "metric": "call compute() on every rank and use its result on one, or make the metric with sync_on_compute=False",
    "checkpoint": "save the checkpoint from every rank: only one of them writes the file",
    "model": "run this forward pass on every rank, or call the module inside the DDP wrapper (ddp.module)",
    "script": "make every rank of the group reach this call, or none: look for a branch that differs by rank",
}


@dataclass(frozen=True)
class Party:
    """Ranks that behaved alike, shown by one of them. Without a collective, they have left."""

    trace: Trace
    ranks: list[int]
    collective: Collective | None

    @property
    def moment(self) -> Moment:
        return self.collective.moment if self.collective else self.trace.moment

    @property
    def kind(self) -> str:
        return self.collective.purpose.kind if self.collective else ""

    @property
    def is_doing(self) -> str:
        if self.collective:
            return f"{verb(self.ranks, 'is', 'are')} {doing(self.collective)}"
        return f"{verb(self.ranks, 'has', 'have')} left"


@dataclass(frozen=True)
class Cause:
    headline: str
    help: str
    culprit: Party | None = None  # the party whose collective the other lacks
    fixed_by_backend: bool = False
    notes: list[str] = field(default_factory=list)
    sized: bool = False


def name_cause(first: Party, second: Party, extra: Collective | None) -> Cause:
    for longer, shorter in ((first, second), (second, first)):
        if cause := _uneven_batches(longer, shorter):
            return cause
    both = f"{first.is_doing} while {second.is_doing}"
    ours, theirs = first.collective, second.collective
    if ours and theirs and doing(ours) == doing(theirs):
        lines = fork_of(ours.site, theirs.site)
        if ours.group != theirs.group:
            both = f"{first.is_doing} in group {ours.group.name} while {second.is_doing} in group {theirs.group.name}"
        elif lines and lines[0].user:
            both = f"{first.is_doing} on line {lines[0].line} while {second.is_doing} on line {lines[1].line}"
    if any(each and each.op in POINT_TO_POINT for each in (ours, theirs)):
        return Cause(both, "order sends and receives so that each has its partner, or post them with isend and irecv")
    if ours and theirs and not extra and (cause := _different_arguments(first, second, ours, theirs)):
        return cause
    culprit = _culprit(first, second, extra)
    if not culprit or not culprit.collective:
        logging = "log" in (first.kind, second.kind) and {first.kind, second.kind} <= {"log", ""}
        return Cause(both, USE_THE_FIX if logging else _SAME_ORDER, None, logging, _step_counts(first, second))
    return _skipped(culprit, culprit.collective, second if culprit is first else first, both)


def _culprit(first: Party, second: Party, extra: Collective | None) -> Party | None:
    ours, theirs = first.collective, second.collective
    # The backend's waits follow the loops, so it is the other rank that is out of step.
    if not ours or first.kind == "meeting":
        return second
    if not theirs or second.kind == "meeting":
        return first
    if not _may_have_run_out(first, second) and not _may_have_run_out(second, first):
        # Two ranks that swapped two collectives align either way, so the program's order goes first where it is sure.
        earlier, is_sure = earlier_in_program(ours, theirs)
        extra = earlier if is_sure else extra or earlier
    return None if extra is None else first if extra.rank == ours.rank else second


def _skipped(culprit: Party, extra: Collective, other: Party, both: str) -> Cause:
    others = name_ranks(other.ranks)
    when = f" ({extra.moment})" if str(extra.moment) else ""
    if culprit.kind == "log":
        awaits_reader = other.kind == "script" and other.collective and other.collective.site.hook == extra.site.hook
        if awaits_reader and reader_of(extra.site) == "the script" and not _logs(other, extra.site.key):
            # The fixed backend would wait for the other rank to log the key or leave the hook, and it does neither.
            return Cause(both, f"log {extra.site.key!r} on every rank, or without sync_dist=True", culprit)
        return Cause(both, USE_THE_FIX, culprit, True, _logging_notes(extra, other, when))
    if extra.purpose == purposes.GRADIENTS and extra.op == "unseen":
        return Cause(
            f"{others} reduced gradients in fewer steps than {name_ranks(culprit.ranks)}", _EVERY_STEP, culprit
        )
    if extra.purpose == purposes.GRADIENTS:
        step = f" in step {extra.moment.step}" if extra.moment.step else ""
        epoch = f" of epoch {extra.moment.epoch}" if step and extra.moment.epoch >= 0 else ""
        op = extra.op.replace("_", "-")
        return Cause(f"{others} ran no gradient {op}{step}{epoch}", _EVERY_STEP, culprit)
    advice = _HELP_FOR_SKIPPED.get(culprit.kind, _SAME_ORDER)
    if not other.collective:
        return Cause(f"{culprit.is_doing}, but {other.is_doing}", advice, culprit)
    if other.kind == "script" or (culprit.kind == "framework" and other.kind != "meeting"):
        # Two branches of the script are as likely as a call that one rank skipped.
        return Cause(both, advice if culprit.kind != "script" else _SAME_ORDER, culprit)
    return Cause(f"{culprit.is_doing}, which {others} skipped", advice, culprit)


def _logs(party: Party, name: str) -> bool:
    return any(key.name == name for key in party.trace.keys)


def _logging_notes(extra: Collective, other: Party, when: str) -> list[str]:
    site = extra.site
    if not site.key:
        return []
    if reader_of(site) and _logs(other, site.key):
        return [
            "an epoch value is reduced by whoever reads it first, so a read on some ranks only is a collective there"
        ]
    return [f"{name_ranks(other.ranks)} did not log {site.key!r} with sync_dist=True at this point{when}"]


def _different_arguments(first: Party, second: Party, ours: Collective, theirs: Collective) -> Cause | None:
    if (ours.op, ours.purpose, ours.group) != (theirs.op, theirs.purpose, theirs.group):
        return None
    if requirement(ours) == requirement(theirs) and ours.op != "all_to_all":
        return None
    what = ours.op + ("" if first.kind == "script" else f" ({doing(ours)})")
    has = "" if ours.op == "all_to_all" else "has "
    headline = (
        f"{what} {has}{payload(ours)} on {name_ranks(first.ranks)}, but {payload(theirs)} on {name_ranks(second.ranks)}"
    )
    if first.kind == "log" and not ours.site.metric:
        return Cause(headline, USE_THE_FIX, None, True, sized=True)
    advice = "pass the same element count, dtype and root on every rank: pad the tensors, or use all_gather_object"
    if ours.site.metric:
        advice = "update the metric on every rank, so that its states have the same dtype and dimensions everywhere"
    elif first.kind in ("gradients", "model", "framework"):
        advice = "build the same model on every rank, and use the same parameters in each step"
    return Cause(headline, advice, sized=True)


def _uneven_batches(longer: Party, shorter: Party) -> Cause | None:
    """`longer` is in a step that `shorter`, whose loop is over, never had."""
    if not longer.collective:
        return None
    ahead, had = longer.moment, _batches(longer, shorter)
    if had is None or had >= ahead.current_step:
        return None
    loop = f"{'validation' if ahead.stage != layout.TEST else 'test'} " if ahead.evaluating else ""
    count = plural(ahead.current_step, f"{loop}batch", f"{loop}batches")
    epoch = f" in epoch {ahead.epoch}" if ahead.epoch >= 0 else ""
    headline = f"{name_ranks(longer.ranks)} had {count}, {name_ranks(shorter.ranks)} had {had}{epoch}"
    notes = [f"{name_ranks(longer.ranks)} blocked there, and may have had more batches to come"]
    if ahead.evaluating and longer.kind == "log":
        return Cause(f"{headline}, and each one reduces {longer.collective.site.key!r}", USE_THE_FIX, longer, True)
    return Cause(headline, _EVEN_BATCHES, longer, False, notes)


def _batches(longer: Party, shorter: Party) -> int | None:
    """How many steps `shorter` ran in the loop that `longer` is still in, if it has left that loop."""
    ahead, moment, calls = longer.moment, shorter.moment, shorter.trace.calls
    if not ahead.current_step:
        return None
    if ahead.stage == layout.NO_STAGE:
        steps = moment.step or int(calls["step"].max(initial=0))
        return steps if _may_have_run_out(longer, shorter) and _has_left_the_loops(longer, shorter) else None
    same_epoch = (calls["run"] == ahead.run) & (calls["epoch"] == ahead.epoch)
    if not ahead.evaluating:
        if (moment.run, moment.epoch) == (ahead.run, ahead.epoch):
            return moment.step if moment.phase & layout.TRAIN_LOOP_DONE else None
        later = not shorter.collective or (moment.run, moment.epoch) > (ahead.run, ahead.epoch)
        return int(calls["step"][same_epoch].max()) if later and same_epoch.any() else None
    same_loop = same_epoch & (calls["stage"] == ahead.stage) & (calls["step"] == ahead.step)
    if (moment.run, moment.stage, moment.epoch, moment.step) == (ahead.run, ahead.stage, ahead.epoch, ahead.step):
        if moment.loader == ahead.loader:
            return moment.eval_step if moment.phase & layout.EVAL_LOOP_DONE else None
        if moment.loader < ahead.loader:
            return None
    elif (moment.run, moment.epoch, moment.step) < (ahead.run, ahead.epoch, ahead.step):
        return None
    steps_seen = calls["eval_step"][same_loop & (calls["loader"] == ahead.loader)]
    # Its records count its steps only if every step made one, as the other rank's did.
    own = longer.trace.calls[: longer.collective.index if longer.collective else 0]
    each_step = len(own) and own["eval_step"][-1] in (ahead.eval_step, ahead.eval_step - 1) and ahead.eval_step > 1
    return int(steps_seen.max()) if each_step and len(steps_seen) else None


def _may_have_run_out(longer: Party, shorter: Party) -> bool:
    """Outside a Trainer: DDP has begun a step on `longer` that `shorter`, now past the step's loop, has not."""
    if not longer.collective or longer.moment.stage != layout.NO_STAGE or longer.kind in ("script", "metric"):
        return False
    if not shorter.collective:
        return longer.moment.step > int(shorter.trace.calls["step"].max(initial=shorter.moment.step))
    fork = fork_of(longer.collective.site, shorter.collective.site)
    in_same_loop = fork is not None and bool(fork[0].loops) and fork[0].loops[-1] in fork[1].loops
    return longer.moment.step > shorter.moment.step and not in_same_loop


def _has_left_the_loops(longer: Party, shorter: Party) -> bool:
    if not longer.collective or not shorter.collective:
        return True
    fork = fork_of(longer.collective.site, shorter.collective.site)
    shared = fork and any(
        frame.loops for frame in longer.collective.site.stack[: longer.collective.site.stack.index(fork[0])]
    )
    return fork is not None and not shared and not fork[1].loops and fork[1].line > fork[0].line


def _step_counts(first: Party, second: Party) -> list[str]:
    for longer, shorter in ((first, second), (second, first)):
        if _may_have_run_out(longer, shorter):
            counts = plural(longer.moment.step, "batch", "batches"), shorter.moment.step
            return [
                f"so far {name_ranks(longer.ranks)} had {counts[0]}, {name_ranks(shorter.ranks)} had {counts[1]}: "
                "either the shards are uneven, or only some ranks make the call that follows the loop"
            ]
    return []
