"""Verdicts and findings: the data of `verdict.json`, and its plain-text form."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

# That of verdict.json, which has nothing to do with the run folder's.
VERDICT_FORMAT = 1
MAX_PLACES = 6


@dataclass
class Place:
    """A line of the user's code."""

    ranks: list[int]
    file: str
    line: int
    note: str
    source: str = ""

    @property
    def label(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@dataclass
class Side:
    """What some ranks that behaved alike were doing."""

    ranks: list[int]
    op: str
    where: str = ""
    detail: str = ""
    places: list[Place] = field(default_factory=list)


@dataclass
class Mark:
    """A collective at which the ranks "parted", or in which one is "blocked". `index` is its row in the trace."""

    rank: int
    index: int
    role: str


@dataclass(repr=False)
class Finding:
    """One cause. `marks` refer to the run's attempt number `attempt`, counted from 0."""

    severity: str
    kind: str
    headline: str
    keys: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    help: str = ""
    fixed_by_backend: bool = False
    ranks: list[int] = field(default_factory=list)  # the odd ones out
    sides: list[Side] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    attempt: int = 0

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Finding:
        sides = [Side(**{**side, "places": [Place(**place) for place in side["places"]]}) for side in data["sides"]]
        places, marks = [Place(**place) for place in data["places"]], [Mark(**mark) for mark in data["marks"]]
        return cls(**{**data, "sides": sides, "places": places, "marks": marks})

    def __str__(self) -> str:
        names = [name_ranks(side.ranks) for side in self.sides]
        name_width = max(map(len, names), default=0)
        op_width = max((len(side.op) for side in self.sides), default=0)
        evidence = []
        for name, side in zip(names, self.sides, strict=True):
            rest = "   ".join(part for part in (side.where, side.detail) if part)
            evidence.append(f"  {name:{name_width}}  {side.op:{op_width}}  {rest}".rstrip())
            evidence += [f"  {'':{name_width}}  {place.label}  {place.source}".rstrip() for place in side.places]
        advice = [f"  note: {note}" for note in self.notes] + ([f"  help: {self.help}"] if self.help else [])
        return "\n\n".join("\n".join(block) for block in ([self.headline], evidence, advice) if block)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ..view import display

        return display.finding_html(self)


@dataclass(repr=False)
class Verdict:
    """How a run ended, and why. The first finding is the root cause; `notes` say what was changed or not seen."""

    outcome: str
    findings: list[Finding] = field(default_factory=list)
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    ranks: int = 0
    missing_ranks: list[int] = field(default_factory=list)
    backend: str = ""
    device: str = ""
    trace_complete: bool = True

    @property
    def ok(self) -> bool:
        """The run completed with no error finding."""
        return self.outcome == "completed" and all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"format": VERDICT_FORMAT, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_markdown(self) -> str:
        """The verdict, ready to paste into a bug report."""
        from ..view import display

        return display.verdict_markdown(self)

    def __str__(self) -> str:
        closing = "\n".join([f"{self.outcome}: {self.summary}", *(f"  note: {note}" for note in self.notes)])
        return "\n\n".join([*map(str, self.findings), closing])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ..view import display

        return display.verdict_html(self)


def name_ranks(ranks: Iterable[int]) -> str:
    """ "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    if not ordered:
        return "the script"
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and rank == spans[-1][1] + 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    texts = [str(low) if low == high else f"{low}{', ' if high == low + 1 else '-'}{high}" for low, high in spans]
    if len(texts) > 6:
        texts = [*texts[:5], f"... ({len(ordered)} in all)"]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(texts)}"
