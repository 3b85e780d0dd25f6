"""Compares the replicas' weights at the checks that they all made."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from ...format.training import AT_END, CHECK_PERIOD, ParameterEntry
from .replicas import Replica, ReplicatedModule

# A gap counts if it exceeds this share of the most that the parameter moved between two checks, and rounding too.
_SHARE_OF_MOVEMENT = 1e-3
_ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT32_ROUNDING = 2.0**-19
# Fresh noise turns a gap in a random direction. This many standard deviations rule that out.
_DEVIATIONS = 3.3


@dataclass(eq=False)
class WeightGaps:
    """The arrays have a row for each check, and a column for each parameter."""

    module: ReplicatedModule
    parameters: list[ParameterEntry]
    points: np.ndarray
    steps: np.ndarray  # the number of the step after which each check was made
    gaps: np.ndarray  # how far the farthest rank is from the first; NaN where the parameter was not checked
    movement: np.ndarray  # the most that it has moved between two checks, so far
    norms: np.ndarray
    is_adjusted: bool  # the script changes weights between an update and the next forward pass

    @cached_property
    def limits(self) -> np.ndarray:
        rounding = np.array([_ROUNDING.get(each.dtype, _FLOAT32_ROUNDING) for each in self.parameters])
        return np.maximum(_SHARE_OF_MOVEMENT * self.movement, rounding * self.norms)

    @cached_property
    def differs(self) -> np.ndarray:
        return self.gaps > self.limits

    @property
    def ends_with_last_check(self) -> bool:
        """Whether the last row is from after training, when a rank may have loaded other weights."""
        return bool(len(self.points)) and int(self.points[-1]) & AT_END == AT_END

    @cached_property
    def onset(self) -> int | None:
        """The check since which the replicas have differed, unless they are made alike again as often as that."""
        differing = np.count_nonzero(self.differs, axis=1) > 0
        if not differing[-1:].any():
            return None
        edges = np.flatnonzero(np.diff(differing, prepend=False))
        healed = self.steps[edges[1::2]] - self.steps[edges[:-1:2]]
        onset = int(edges[-1])
        lasted = self.steps[-1] - self.steps[onset]
        return None if len(healed) and lasted <= 2 * healed.max() + CHECK_PERIOD else onset

    def is_carried_on(self, onset: int) -> bool:
        """Whether each check's gap is mostly that of the check before. Noise that is taken off again leaves none."""
        points, columns = self.points[onset:], self.differs[-1]
        ours, *others = (_table(each, points, self.parameters)[:, columns] for each in self.module.replicas.values())
        for theirs in others:
            with np.errstate(all="ignore"):
                gaps = theirs["first"] - ours["first"] + 1j * (theirs["second"] - ours["second"])
                cosines = np.nan_to_num(np.cos(np.angle(gaps[1:] / gaps[:-1])), nan=1)  # An overflow stays.
            differs = _distance(ours, theirs) > self.limits[onset:, columns]
            cosines = cosines[differs[1:] & differs[:-1]]
            if cosines.sum() > max(len(cosines) / 2, _DEVIATIONS * np.sqrt(len(cosines))):
                return True
        return False

    def alike_ranks(self, check: int) -> list[list[int]]:
        """The ranks, grouped by their weights at a check."""
        groups: list[tuple[np.ndarray, list[int]]] = []
        for rank, replica in self.module.replicas.items():
            own = _table(replica, self.points[check : check + 1], self.parameters)
            alike = (ranks for other, ranks in groups if not (_distance(own, other) > self.limits[check]).any())
            if (ranks := next(alike, None)) is None:
                groups.append((own, [rank]))
            else:
                ranks.append(rank)
        return [ranks for _, ranks in groups]


def compare_weights(module: ReplicatedModule, before: float) -> WeightGaps | None:
    """How far apart the replicas were at each check that all of them made before the time `before`."""
    made = (_points(each.weights[each.weights["time"] < before]) for each in module.replicas.values())
    points, first = reduce(np.intersect1d, made), module.first
    own = [each for each in first.trace.fingerprints.of(ParameterEntry) if each.replica == first.id]
    parameters = list({each.name: each for each in own}.values())
    if module.is_exempt or not len(points) or not parameters:
        return None
    reference, later = _table(first, points, parameters), _table(first, points, parameters, is_last=True)
    gaps, is_adjusted = np.full(reference.shape, np.nan), bool((_distance(reference, later) > 0).any())
    for replica in list(module.replicas.values())[1:]:
        updated, used = _table(replica, points, parameters), _table(replica, points, parameters, is_last=True)
        # Replicas that are alike after the update, or by the next forward pass, have not drifted.
        gaps = np.fmax(gaps, np.fmin(_distance(reference, updated), _distance(later, used)))
        is_adjusted |= bool((_distance(updated, used) > 0).any())
    # Checks of one parameter that a wrapped ring has half forgotten, or that a rank is still writing, say nothing.
    checked = ~np.isnan(gaps).all(axis=1)
    if len(points) > 1 and int(points[-1]) & AT_END != AT_END:
        checked[-1] &= not (np.isnan(gaps[-1]) & ~np.isnan(gaps[-2])).any() or (gaps[-1] > 0).any()  # one optimizer's
    elif len(points) > 1:
        # Training may have gone on since, or every rank may have loaded one checkpoint, which undoes no drift.
        is_stale = reference["time"][-1].max() < reference["time"][-2].max()
        checked[-1] &= not is_stale and ((gaps[-1] > 0).any() or not (gaps[-2] > 0).any())
    finite = {name: np.nan_to_num(reference[name], nan=0, posinf=0) for name in ("moved", "norm")}
    movement, steps = np.maximum.accumulate(finite["moved"]), reference["number"].max(axis=1).astype(np.int64)
    if not checked.any():
        return None
    points, steps, gaps, movement, norms = (each[checked] for each in (points, steps, gaps, movement, finite["norm"]))
    return WeightGaps(module, parameters, points, steps, gaps, movement, norms, is_adjusted)


def points_of(records: np.ndarray) -> np.ndarray:
    return records["reductions"].astype(np.uint64) << np.uint64(32) | records["unreduced"].astype(np.uint64)


def _points(weights: np.ndarray) -> np.ndarray:
    return np.unique(points_of(weights))


def _table(replica: Replica, points: np.ndarray, parameters: list[ParameterEntry], is_last: bool = False) -> np.ndarray:
    """A replica's first or last record for each point and parameter. Where there is none, the time is 0."""
    column_of = {each.name: column for column, each in enumerate(parameters)}
    own = replica.trace.fingerprints.of(ParameterEntry)
    by_id = np.array([*(column_of.get(each.name, -1) for each in own), -1])
    records = replica.weights if is_last else replica.weights[::-1]  # The last assignment to a cell stays.
    made_at = points_of(records)
    columns = by_id[np.minimum(records["parameter"], len(own))]
    rows = np.minimum(np.searchsorted(points, made_at), len(points) - 1)
    wanted = (columns >= 0) & (points[rows] == made_at)
    table = np.zeros((len(points), len(parameters)), records.dtype)
    table[rows[wanted], columns[wanted]] = records[wanted]
    return table


def _distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Weights that have overflowed on both ranks are alike, and on one of them infinitely far apart."""
    with np.errstate(all="ignore"):
        distance = np.hypot(ours["first"] - theirs["first"], ours["second"] - theirs["second"]) / np.sqrt(2)
    ours_finite, theirs_finite = np.isfinite(ours["norm"]), np.isfinite(theirs["norm"])
    distance = np.where(ours_finite & theirs_finite, distance, np.where(ours_finite == theirs_finite, 0, np.inf))
    return np.where((ours["time"] != 0) & (theirs["time"] != 0), distance, np.nan)
