"""A kind of line: how to know it, and the events that it stands for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from ...model.job_log import LogEvent, LogLine, Noted, Sign


class LinePattern:
    """`word` is in every such line. Looking for it first is much faster than the pattern."""

    def __init__(self, word: str, pattern: str, build: Callable[[re.Match[str], LogLine], Iterable[LogEvent]]) -> None:
        self.word, self._pattern, self._build = word, re.compile(pattern), build

    def events(self, line: LogLine) -> Iterable[LogEvent]:
        found = self._pattern.search(line.text)
        return self._build(found, line) if found else ()


def noting(sign: Sign, word: str, pattern: str = "") -> LinePattern:
    """The pattern's groups are the details."""
    return LinePattern(word, pattern or re.escape(word), lambda found, line: [Noted(line, sign, found.groups(""))])
