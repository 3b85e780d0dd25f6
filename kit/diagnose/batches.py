"""Recognises a divergence that comes from one rank's loop being shorter than another's."""

from __future__ import annotations

from ..format.frames import Frame
from ..format.moment import Phase, Stage
from ..frameworks.purposes import HOOKS_AFTER_TRAINING
from ..model.collective import Collective
from ..verdict.verdict import name_ranks
from .divergence import fork_of
from .rank_sets import Cause, RankSet
from .wording import USE_THE_FIX, plural

EVEN_BATCHES = "give every rank the same number of batches: pad or trim the shards, and skip a batch on all or none"


def uneven_batches(longer: RankSet, shorter: RankSet) -> Cause | None:
    """`longer` is in a step that `shorter`, whose loop is over, never had."""
    collective, ahead = longer.collective, longer.moment
    if not collective or not ahead.current_step:
        return None
    more, fewer = name_ranks(longer.ranks), name_ranks(shorter.ranks)
    if (last := _last_epoch(collective, shorter)) is not None:
        advice = "stop all ranks in the same epoch: agree first, with trainer.strategy.reduce_boolean_decision"
        return Cause(f"{fewer} stopped training after epoch {last}, but {more} went on", advice, longer)
    if ahead.stage == Stage.NONE:
        had = _plain_steps(collective, shorter)
    else:
        had = (
            _evaluation_steps(longer, collective, shorter) if ahead.evaluating else _training_steps(collective, shorter)
        )
    # A last batch reduces its gradients even in mid-accumulation, which shows in that step that others have more.
    ends_here = shorter.kind == "gradients" and had == ahead.step and longer.kind == "meeting"
    at_least = ahead.current_step
    if ends_here and not ahead.phase & Phase.LAST_BATCH and shorter.moment.phase & Phase.LAST_BATCH:
        at_least += 1
    if had is None or had >= at_least:
        return None
    loop = "test " if ahead.stage == Stage.TEST else "validation " if ahead.evaluating else ""
    count = plural(at_least, f"{loop}batch", f"{loop}batches")
    headline = f"{more} had {count}, {fewer} had {had}"
    if ahead.epoch >= 0:
        headline += f" in epoch {ahead.epoch}"
    if ahead.evaluating and longer.kind == "log" and _steps_only_log(longer, collective):
        return Cause(f"{headline}, and each one reduces {collective.site.key!r}", USE_THE_FIX, longer, True)
    notes = [] if ahead.phase & Phase.LAST_BATCH else [f"{more} blocked there, and may have had more batches to come"]
    return Cause(headline, EVEN_BATCHES, longer, notes=notes, blames_other=True)


def _steps_only_log(longer: RankSet, collective: Collective) -> bool:
    """Whether the step before issued nothing else, which would be left over with the fixed backend too."""
    trace, ahead = longer.trace, collective.moment
    for index in range(collective.index - 1, -1, -1):
        earlier = trace.collective(index)
        if earlier.moment._replace(eval_step=ahead.eval_step) != ahead or earlier.moment.eval_step < max(
            ahead.eval_step - 1, 1
        ):
            break
        # DDP broadcasts buffers in a loop's first step only.
        if earlier.purpose.kind not in ("log", "model"):
            return False
    return True


def _last_epoch(ahead: Collective, shorter: RankSet) -> int | None:
    """The epoch after which `shorter` ended the fit, if the other rank has begun a later one."""
    calls, moment = shorter.trace.calls, shorter.moment
    epochs = calls["epoch"][(calls["run"] == ahead.moment.run) & (calls["stage"] == Stage.TRAIN)]
    is_over = (
        not shorter.collective or moment.run != ahead.moment.run or shorter.collective.site.hook in HOOKS_AFTER_TRAINING
    )
    if ahead.moment.stage == Stage.TRAIN and is_over and len(epochs) and epochs.max() < ahead.moment.epoch:
        return int(epochs.max())
    return None


def _training_steps(collective: Collective, shorter: RankSet) -> int | None:
    ahead, moment, calls = collective.moment, shorter.moment, shorter.trace.calls
    if shorter.collective and (moment.run, moment.epoch) == (ahead.run, ahead.epoch):
        return moment.step if moment.phase & (Phase.TRAIN_LOOP_DONE | Phase.LAST_BATCH) else None
    # Run 0 is outside any Trainer.
    later = not shorter.collective or not moment.run or (moment.run, moment.epoch) > (ahead.run, ahead.epoch)
    steps = calls["step"][(calls["run"] == ahead.run) & (calls["epoch"] == ahead.epoch)]
    return int(steps[-1]) if later and len(steps) else None


def _evaluation_steps(longer: RankSet, collective: Collective, shorter: RankSet) -> int | None:
    ahead, moment, calls = collective.moment, shorter.moment, shorter.trace.calls
    if (moment.run, moment.stage, moment.epoch, moment.step) == (ahead.run, ahead.stage, ahead.epoch, ahead.step):
        if moment.loader == ahead.loader:
            return moment.eval_step if moment.phase & Phase.EVAL_LOOP_DONE else None
        if moment.loader < ahead.loader:
            return None
    elif moment.run and (moment.run, moment.epoch, moment.step) < (ahead.run, ahead.epoch, ahead.step):
        return None
    same_loop = (calls["run"] == ahead.run) & (calls["epoch"] == ahead.epoch) & (calls["stage"] == ahead.stage)
    steps = calls["eval_step"][same_loop & (calls["step"] == ahead.step) & (calls["loader"] == ahead.loader)]
    # Its records count its steps only if every step makes one, as the other rank's last did.
    before = longer.trace.calls["eval_step"][: collective.index][-1:].tolist()
    every_step = ahead.eval_step > 1 and before in ([ahead.eval_step], [ahead.eval_step - 1])
    return int(steps.max()) if every_step and len(steps) else None


def _plain_steps(ahead: Collective, shorter: RankSet) -> int | None:
    """Outside a Trainer, the source must show that `shorter` is past the step's loop, in a call that none can skip."""
    if not shorter.collective:
        return max(shorter.moment.step, int(shorter.trace.calls["step"].max(initial=0))) or None
    fork = fork_of(ahead.site, shorter.collective.site)
    if fork is None or not fork[0].user:
        return None
    ours, theirs = (
        [frame for frame in each.site.stack[each.site.stack.index(at) :] if frame.user]
        for each, at in zip((ahead, shorter.collective), fork, strict=True)
    )
    in_a_deeper_loop = set(fork[0].loops) - set(fork[1].loops) or any(frame.loops for frame in ours[1:])
    can_be_skipped = set(fork[1].branches) - set(fork[0].branches) or any(frame.branches for frame in theirs[1:])
    is_past_all_loops = not fork[1].loops and fork[1].line > fork[0].line and not _in_callers_loop(ahead, fork[0])
    return shorter.moment.step or None if in_a_deeper_loop and (is_past_all_loops or not can_be_skipped) else None


def _in_callers_loop(collective: Collective, frame: Frame) -> bool:
    stack = collective.site.stack
    return any(caller.loops for caller in stack[: stack.index(frame)])
