"""The hint for an evaluation whose sampler repeated rows, to give every rank as many."""

from __future__ import annotations

from ...format.moment import Stage
from ...format.training import PassEntry
from ...model.recording import Attempt
from ...verdict.verdict import Finding
from ..evidence import Evidence
from ..training.passes import evaluations
from ..wording import distinct, places_at

_LOOPS = {int(Stage.VALIDATE): "validation", int(Stage.TEST): "test"}
_HELP = {
    "DistributedSampler": "for an exact score, evaluate on one rank, or shard without padding and weigh by the rows; "
    "this is no fault if the script drops the repeats itself",
    "Accelerate": "collect the results with accelerator.gather_for_metrics, which drops the repeats",
}


def padded_evaluations(evidence: Evidence, known: list[Finding]) -> list[Finding]:
    hints = filter(None, (_padded(passes, evidence.attempt) for passes in evaluations(evidence.attempt)))
    return list({hint.headline: hint for hint in hints}.values())[:3]


def _padded(passes: dict[int, PassEntry], attempt: Attempt) -> Finding | None:
    first = next(iter(passes.values()))
    sharding = first.sharding
    rows = {each.sharding.shard: each.sharding.rows for each in passes.values() if each.sharding and each.is_complete}
    if not sharding or len(rows) != sharding.shards or sharding.sampler not in _HELP:
        return None
    dataset_rows = max(each.sharding.dataset_rows for each in passes.values() if each.sharding)
    repeated = sum(rows.values()) - dataset_rows
    if sharding.sampler == "DistributedSampler" and repeated >= sharding.shards:  # more than padding: a subclass's wish
        return None
    stacks = (site.stack for site in attempt.traces[min(passes)].sites)
    if repeated <= 0 or any(frame.function == "gather_for_metrics" for stack in stacks for frame in stack):
        return None
    loop, ranks = _LOOPS.get(first.stage, "evaluation"), list(passes)
    size = f"{repeated:,} of {dataset_rows:,} {loop} rows {'were' if repeated > 1 else 'was'} counted twice"
    if repeated > dataset_rows:
        size = f"{dataset_rows:,} {loop} rows were counted as {sum(rows.values()):,}"
    return Finding(
        severity="hint",
        kind="padded_evaluation",
        headline=f"{size}: {sharding.sampler} repeats rows so that {sharding.shards} ranks get equal shares",
        places=distinct(
            places_at(sharding.made_at if first.stage == Stage.NONE else None, ranks, "the sampler is made here")
            + places_at(first.made_at, ranks, "the loader is made here")
            + places_at(first.read_at, ranks, "the batches are read here")
        ),
        help=_HELP[sharding.sampler],
        ranks=ranks,
    )
