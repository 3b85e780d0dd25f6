"""Where this rank is, in terms that another rank can compare with its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

_AFTER_EVERY_BATCH = 2**62


class Site(NamedTuple):
    """One callback's or the module's implementation of a hook."""

    name: str
    hook: str
    is_last: bool
    """Callbacks come first, so the whole hook is over when the module's or the strategy's part is."""
    is_progress_bar: bool


class Place(NamedTuple):
    """A moment between two meetings: a stretch of a loop, and how often some hooks had ended within it."""

    stretch: tuple[int, int, int]
    endings: tuple[tuple[str, int], ...]


class Progress:
    """Written by the training thread and read by the thread that answers other ranks."""

    def __init__(self) -> None:
        self.meetings = 0
        self.in_meeting = False
        self.backwards = 0
        self.sites: list[Site] = []
        self.place: Place | None = None
        # One attribute, so that the other thread never sees a new stretch with the old one's counts.
        self._now: tuple[tuple[int, int, int], dict[str, int]] = ((0, 0, 0), {})

    @property
    def hook(self) -> str | None:
        sites = self.sites[-1:]
        return sites[0].hook if sites else None

    def enter(self, site: Site) -> None:
        self.sites.append(site)
        self.place = None

    def leave(self) -> None:
        site, endings = self.sites.pop(), self._now[1]
        endings[site.name] = endings.get(site.name, 0) + 1
        if site.is_last:
            endings[site.hook] = endings.get(site.hook, 0) + 1
        self.place = None

    def abandon(self) -> None:
        self.sites.pop()
        self.place = None

    def locate(self) -> Place:
        stretch, endings = self._now
        names = (self.sites[-1].name, self.sites[-1].hook) if self.sites else ()
        self.place = Place(stretch, tuple((name, endings.get(name, 0)) for name in names))
        return self.place

    def begin_lockstep(self) -> None:
        """Start something that every rank starts: a training batch or an evaluation run."""
        self._move(self._now[0][0] + 1, 0, 0)

    def begin_evaluation_batch(self, dataloader: int | None, batch: int) -> None:
        self._move(self._now[0][0], (dataloader or 0) + 1, batch)

    def end_dataloader(self, dataloader: int | None) -> Place:
        """Returns the place that a rank has passed once it, too, has ended this dataloader."""
        self.begin_evaluation_batch(dataloader, _AFTER_EVERY_BATCH + 1)
        return Place((*self._now[0][:2], _AFTER_EVERY_BATCH), ())

    def end_meeting(self) -> None:
        self._move(0, 0, 0)
        self.backwards = 0
        self.in_meeting = False
        self.meetings += 1

    def has_passed(self, place: Sequence[Any]) -> bool:
        stretch, endings = self._now
        there = tuple(place[0])
        if stretch != there:
            return stretch > there
        return any(endings.get(name, 0) > count for name, count in place[1])

    def _move(self, lockstep: int, dataloader: int, batch: int) -> None:
        self._now = ((lockstep, dataloader, batch), {})
        self.place = None
