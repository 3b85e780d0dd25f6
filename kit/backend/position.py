"""Where this rank is, in terms that another rank can compare with its own."""

from __future__ import annotations

from typing import Any, NamedTuple

_AFTER_EVERY_BATCH = 2**62


class HookSite(NamedTuple):
    """One callback's or the module's implementation of a hook."""

    name: str
    hook: str
    is_last: bool
    """Callbacks come first, so the whole hook is over when the module's or the strategy's part is."""
    is_progress_bar: bool


class LoopSection(NamedTuple):
    """A part of the loops since the last meeting. Later parts compare greater."""

    starts: int = 0
    """How many training batches and evaluation runs have begun. Every rank begins each of those."""
    dataloader: int = 0
    batch: int = 0


class LoopPosition(NamedTuple):
    """A moment between two meetings: a section of a loop, and how often some hooks had ended within it."""

    section: LoopSection
    endings: tuple[tuple[str, int], ...]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> LoopPosition:
        section, endings = plain
        return cls(LoopSection(*section), tuple((name, count) for name, count in endings))


class PositionTracker:
    """Written by the training thread and read by the thread that answers other ranks."""

    def __init__(self) -> None:
        self.sites: list[HookSite] = []
        self.position: LoopPosition | None = None
        self.has_read = False
        """Whether the script has read the metrics since the latest hook began."""
        self.restart()

    def restart(self) -> None:
        self.meetings = 0
        self.in_meeting = False
        self.backwards = 0
        self._move(LoopSection())

    @property
    def hook(self) -> str | None:
        sites = self.sites[-1:]
        return sites[0].hook if sites else None

    def enter(self, site: HookSite) -> None:
        self.sites.append(site)
        self.position = None
        self.has_read = False

    def leave(self) -> None:
        site, endings = self.sites.pop(), self._now[1]
        endings[site.name] = endings.get(site.name, 0) + 1
        if site.is_last:
            endings[site.hook] = endings.get(site.hook, 0) + 1
        self.position = None

    def leave_by_exception(self) -> None:
        """Other ranks must not take a hook that broke off for one that ended without their key.

        A hook that raises after a read has logged what it meant to, and acts on the value. So will the others.
        """
        if self.has_read:
            self.leave()
        else:
            self.sites.pop()
            self.position = None

    def locate(self) -> LoopPosition:
        section, endings = self._now
        names = (self.sites[-1].name, self.sites[-1].hook) if self.sites else ()
        self.position = LoopPosition(section, tuple((name, endings.get(name, 0)) for name in names))
        return self.position

    def begin_lockstep(self) -> None:
        """Start something that every rank starts: a training batch or an evaluation run."""
        self._move(LoopSection(self._now[0].starts + 1))

    def begin_evaluation_batch(self, dataloader: int | None, batch: int) -> None:
        self._move(LoopSection(self._now[0].starts, (dataloader or 0) + 1, batch))

    def end_dataloader(self, dataloader: int | None) -> LoopPosition:
        """Returns the position that a rank has passed once it, too, has ended this dataloader."""
        self.begin_evaluation_batch(dataloader, _AFTER_EVERY_BATCH + 1)
        return LoopPosition(self._now[0]._replace(batch=_AFTER_EVERY_BATCH), ())

    def end_meeting(self) -> None:
        self._move(LoopSection())
        self.backwards = 0
        self.in_meeting = False
        self.meetings += 1

    def has_passed(self, position: LoopPosition) -> bool:
        section, endings = self._now
        if section != position.section:
            return section > position.section
        return any(endings.get(name, 0) > count for name, count in position.endings)

    def _move(self, section: LoopSection) -> None:
        # One attribute, so that the other thread never sees a new section with the old one's counts.
        self._now: tuple[LoopSection, dict[str, int]] = (section, {})
        self.position = None
