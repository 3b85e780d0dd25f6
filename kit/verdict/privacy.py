"""For the modules that do not yet import `kit.privacy`."""

from ..privacy.scrubber import Scrubber
from ..privacy.terminal import printable

__all__ = ["printable", "scrub"]


def scrub(text: str) -> str:
    return Scrubber().text(text)
