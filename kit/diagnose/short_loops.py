"""Says why one rank's loop was shorter than another's, in its framework's terms: it broke out, or its data ran out."""

from __future__ import annotations

from dataclasses import replace

from ..format.frames import Branch, Frame
from ..format.loops import PipelineEntry
from ..format.moment import Phase, Stage
from ..frameworks import conditions
from ..frameworks.purposes import cures_for, join_for
from ..model.purposes import FORWARD_SHARDS
from ..verdict.rank_names import name_ranks
from ..verdict.verdict import Place
from .batches import EVEN_BATCHES, uneven_batches
from .divergence import fork_of
from .rank_sets import Cause, RankSet
from .wording import or_the_fix, plural


def shorter_loop(longer: RankSet, shorter: RankSet) -> Cause | None:
    """`longer` is in a round of a loop that `shorter` never had."""
    uneven, ahead = uneven_batches(longer, shorter), longer.moment
    has_left = ahead.stage == Stage.NONE and (uneven or _is_past_the_loop(longer, shorter))
    if has_left and (cause := _broke_out(longer, shorter)):
        return cause
    if not uneven or not longer.collective:
        return None
    if uneven.fixed_by_backend:
        return replace(uneven, help=or_the_fix(f"log {longer.collective.site.key!r} with on_step=False"))
    if ahead.phase & Phase.OPTIMIZER_STEPS:
        more, fewer = name_ranks(longer.ranks), name_ranks(shorter.ranks)
        headline = (
            f"{more} began optimizer step {ahead.step}, but {fewer} had {plural(_steps(longer, shorter), 'step')}"
        )
        uneven = replace(uneven, headline=headline, help=EVEN_BATCHES, blames_other=True)
    if join := _join(longer):
        return replace(uneven, help=f"{join}; or {uneven.help}")
    return uneven


def _steps(longer: RankSet, shorter: RankSet) -> int:
    calls = shorter.trace.calls[: shorter.collective.index + 1 if shorter.collective else None]
    return int(calls["step"][calls["run"] == longer.moment.run].max(initial=0))


def _join(longer: RankSet) -> str:
    """Join stands in for DDP's own collectives, and for no others."""
    trace = longer.trace
    is_sharded = any(site.purpose == FORWARD_SHARDS for site in trace.sites)
    if longer.moment.stage != Stage.NONE or is_sharded or trace.fingerprints.of(PipelineEntry):
        return ""
    return join_for(trace) if longer.kind in ("gradients", "model", "framework") else ""


def _is_past_the_loop(longer: RankSet, shorter: RankSet) -> bool:
    """For a loop whose steps are not counted: `shorter` has been in it, and is now outside every loop."""
    if not longer.collective or longer.collective.site not in shorter.trace.sites:
        return False
    if not shorter.collective:
        return True
    fork = fork_of(longer.collective.site, shorter.collective.site)
    in_a_loop = any(frame.loops for frame in shorter.collective.site.stack)
    return bool(fork and not in_a_loop and fork[1].line > fork[0].line)


def _ways_out(longer: RankSet, shorter: RankSet) -> list[tuple[Frame, Branch]]:
    """The breaks, returns and tests of the loops that only `longer` is in. One that tests the rank comes first."""
    own = shorter.collective.site if shorter.collective else shorter.trace.exit.left_at or shorter.trace.exit.failure
    still_in = {(frame.function, loop) for frame in (own.stack if own else ()) for loop in frame.loops}
    ways = [
        (frame, stop)
        for frame in (longer.collective.site.stack if longer.collective else ())
        for stop in frame.stops
        if (frame.function, stop.loop) not in still_in and conditions.may_differ(stop.condition)
    ]
    return sorted(ways, key=lambda way: not conditions.depends_on_rank(way[1].condition))


def _broke_out(longer: RankSet, shorter: RankSet) -> Cause | None:
    if not (ways := _ways_out(longer, shorter)):
        return None
    steps, stop = _steps(longer, shorter), ways[0][1]
    when = f", after step {steps}" if steps else ""
    advice = f"broadcast the decision to stop, so that every rank leaves together: {cures_for(longer.trace).agree}"
    if not conditions.depends_on_rank(stop.condition):
        advice += f". If it ran out of batches instead, {_join(longer) or EVEN_BATCHES}"
    return Cause(
        f"{name_ranks(shorter.ranks)} left the loop early{when}, but {name_ranks(longer.ranks)} went on",
        advice,
        longer,
        notes=[f"each rank decides by itself whether the loop ends on line {stop.line}, from `{stop.condition}`"],
        blames_other=True,
        places=[
            Place(shorter.ranks, frame.file, way.line, "the loop can end here", way.source) for frame, way in ways[:2]
        ],
    )
