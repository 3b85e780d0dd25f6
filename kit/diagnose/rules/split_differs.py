"""The finding for ranks that take their shards from datasets that are not the same."""

from __future__ import annotations

from collections import Counter, defaultdict

from ...format.training import DatasetColumn, LineRole, PassEntry
from ...verdict.verdict import Finding, Side, name_ranks
from ..evidence import Evidence
from ..training.passes import matched_passes
from ..wording import cited, distinct, places_at

# Ranks that each make up data of their own have no row in common, and lose nothing.
_FEWEST_SHARED_ROWS = 3


def split_differs(evidence: Evidence, before: float, known: list[Finding]) -> list[Finding]:
    for passes in sorted(matched_passes(evidence.attempt), key=lambda each: not next(iter(each.values())).trains):
        for group in [*(module.ranks for module in evidence.modules), list(range(evidence.attempt.world))]:
            sharded = {rank: passes[rank] for rank in group if rank in passes}
            shards = {(each.sharding.shard, each.sharding.shards) for each in sharded.values() if each.sharding}
            if shards == {(shard, len(group)) for shard in range(len(group))} and (found := _differing(sharded)):
                return [_finding(evidence, sharded, found)]
    return []


def _differing(passes: dict[int, PassEntry]) -> dict[int, DatasetColumn] | None:
    """Each rank's form of the first column that differs."""
    for alike in zip(*(each.columns for each in passes.values()), strict=False):
        first = alike[0]
        for other in alike[1:]:
            shared = set(first.smallest_rows) & set(other.smallest_rows)
            is_comparable = other.name == first.name and (not first.smallest_rows or len(shared) >= _FEWEST_SHARED_ROWS)
            if is_comparable and other.order != first.order:
                return dict(zip(passes, alike, strict=True))
    return None


def _finding(evidence: Evidence, passes: dict[int, PassEntry], columns: dict[int, DatasetColumn]) -> Finding:
    ranks, first, column = list(passes), next(iter(passes.values())), next(iter(columns.values()))
    alike = defaultdict(list)
    for rank, each in columns.items():
        alike[each.order].append(rank)
    (usual, count), (_, runner_up) = Counter(each.order for each in columns.values()).most_common(2)
    seeds = [place for module in evidence.modules[:1] for place in cited(module, LineRole.SEED, "a seed is set here")]
    places = distinct(
        places_at(column.made_at, ranks, "the rows are chosen here")
        + places_at(first.sampler_made_at, ranks, "the sampler is made here")
        + places_at(first.made_at, ranks, "the loader is made here")
        + seeds
    )
    what = "Subset's indices" if not column.smallest_rows else f"rows of {first.dataset_class}.{column.name}"
    versions = "; ".join(f"one on {name_ranks(same)}" for same in list(alike.values())[:4])
    return Finding(
        severity="warning",
        kind="split_differs",
        headline=f"split differs: {name_ranks(ranks)} take their shards from datasets that are not the same",
        places=places,
        help="split and shuffle alike on every rank, with a seed that does not depend on the rank: "
        "random_split(data, lengths, generator=torch.Generator().manual_seed(0))",
        ranks=[rank for rank in ranks if count == runner_up or columns[rank].order != usual],
        sides=[Side(ranks, "", place.note, "", [place]) for place in places[:2]],
        notes=[
            f"the {what} come in {len(alike)} versions: {versions}",
            "so the shards overlap, and one rank may train on rows that another holds out",
        ],
    )
