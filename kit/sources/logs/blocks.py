"""Picks the parts of a log that are worth parsing, in bounded time and memory.

Those are its start, its end, and the blocks with a word of failure. In a small log, that is all of it.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..compression import BLOCK_BYTES, GZIP_DAMAGE, read_blocks

MOST_BLOCKS = 384  # for all the files of a job together
# Each is a pass over the whole file, and a longer one is faster.
_FAILURE_WORDS = (
    b"Traceback (most recent call last)",
    b"collective operation timeout",
    b"Operation timed out after",
    b"terminated with ",
    b"terminate called after",
    b"ast enqueued ",
    b"watchdog got stuck for",
    b"distributed.elastic",
    b"distributed/elastic",
    b" CANCELLED AT ",
    b"srun: error: ",
    b"kill event",
    b"sigkill_handler",
)


class LogBlock(NamedTuple):
    offset: int
    first_line: int
    content: bytes


@dataclass
class Excerpt:
    blocks: list[LogBlock] = field(default_factory=list)
    lines: int = 0
    left_out: bool = False  # there were more blocks with a word of failure than could be kept
    is_cut_off: bool = False


def read_excerpt(path: Path, most_blocks: int) -> Excerpt:
    """Of blocks that tell of a failure the earliest are kept, for the first error, and the latest, for the end."""
    excerpt, edge = Excerpt(), max(most_blocks // 16, 1)
    earliest: list[LogBlock] = []
    latest: deque[LogBlock] = deque(maxlen=max(most_blocks * 5 // 8, 2))
    last: deque[LogBlock] = deque(maxlen=edge + 1)
    offset, follows_failure, is_mid_line = 0, False, False
    try:
        for content in read_blocks(path):
            block = LogBlock(offset, excerpt.lines + 1, content)
            tells = any(word in content for word in _FAILURE_WORDS)
            if offset < edge * BLOCK_BYTES or ((tells or follows_failure) and len(earliest) < 5 * edge):
                earliest.append(block)
            elif tells or follows_failure:
                excerpt.left_out |= len(latest) == latest.maxlen
                latest.append(block)
            last.append(block)
            offset, follows_failure, is_mid_line = offset + len(content), tells, not content.endswith(b"\n")
            excerpt.lines += content.count(b"\n")
    except GZIP_DAMAGE:
        excerpt.is_cut_off = True
    excerpt.lines += is_mid_line
    excerpt.blocks = sorted({*earliest, *latest, *last})
    return excerpt
