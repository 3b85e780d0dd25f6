"""Groups are matched by the order of their creation, so every rank must make every new_group call."""

from __future__ import annotations

from dataclasses import replace

from ..verdict.rank_names import name_ranks
from ..verdict.verdict import Finding, Side
from .rank_sets import RankSet
from .wording import most_telling, stack_places


def groups_out_of_step(finding: Finding, chosen: list[RankSet]) -> Finding | None:
    """The finding, rewritten, if the two sets of ranks wait in groups that they number differently."""
    made = [[each for each in rank_set.trace.creations if each[0].name.isdecimal()] for rank_set in chosen]
    at = next((at for at, (ours, theirs) in enumerate(zip(*made, strict=False)) if ours[0] != theirs[0]), None)
    blocked = {each.collective.communicator.name for each in chosen if each.collective}
    if at is None or not any(group.name in blocked for each in made for group, _ in each[at:]):
        return None
    order = sorted((0, 1), key=lambda side: -len(made[side]))
    sides, places = [], []
    for side in order:
        (group, site), ranks = made[side][at], chosen[side].ranks
        places.append(stack_places(site.stack, ranks, "group created here"))
        sides.append(Side(ranks, "new_group", "", f"group {at}, of {name_ranks(group.ranks)}", places[-1][:1]))
    extra, skipper = made[order[0]][at][0], name_ranks(chosen[order[1]].ranks)
    headline = f"{skipper} skipped the creation of the group of {name_ranks(extra.ranks)}"
    if len(made[0]) == len(made[1]):
        headline = f"{name_ranks(chosen[0].ranks)} and {name_ranks(chosen[1].ranks)} create different groups"
    return replace(
        finding,
        headline=f"deadlock: {headline}, so they number their groups differently and never meet",
        sides=sides,
        places=most_telling(*places),
        help="call new_group on every rank, members or not, with the same arguments and in the same order",
    )
