"""Learns a run's secrets wherever they are named, so that they are hidden where they are not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ..model.job_log import JobLog
from ..model.recording import Recording
from ..sources.compression import GZIP_DAMAGE
from ..sources.logs.blocks import BLOCK_BYTES, read_blocks
from ..sources.rank_output import end_of
from ..verdict.known_secrets import learn, learn_from_command, learn_from_text
from ..verdict.privacy import printable

# Of all of a run's output. A script prints its settings at the start, and a report shows the end.
_MOST_BLOCKS = (8 << 20) // BLOCK_BYTES


def learn_secrets_of(folder: Path, recording: Recording) -> None:
    for text in _texts(folder, recording):
        learn_from_text(printable(text))
    for launch in recording.launches:
        learn_from_command(launch.command)
        for secret in launch.printed_secrets:
            learn(secret)


def _texts(folder: Path, recording: Recording) -> Iterator[str]:
    yield from _log_texts(recording.log) if recording.log else ()
    yield from _output_texts(folder) if recording.launches else ()
    failures = [*recording.stray_failures, *filter(None, (trace.exit.failure for trace in recording.traces))]
    yield from {failure.message for failure in failures}
    stacks = [*(each.stack for each in failures), *(site.stack for trace in recording.traces for site in trace.sites)]
    yield "\n".join({frame.source for stack in stacks for frame in stack if frame.user})


def _log_texts(log: JobLog) -> Iterator[str]:
    yield from (_start_of(Path(file), _MOST_BLOCKS // len(log.files)) for file in log.files)
    yield "\n".join({event.line.text for attempt in log.attempts for event in attempt.events})
    yield from log.ends.values()


def _output_texts(folder: Path) -> Iterator[str]:
    logs = [log for name in ("rank*.log", "launch-*.log") for log in folder.rglob(name) if log.is_file()]
    blocks = max(_MOST_BLOCKS // max(2 * len(logs), 1), 1)
    for log in logs:
        with contextlib.suppress(OSError):
            yield _start_of(log, blocks)
            if log.stat().st_size > blocks * BLOCK_BYTES:
                yield end_of(log, blocks * BLOCK_BYTES)


def _start_of(log: Path, most_blocks: int) -> str:
    blocks: list[bytes] = []
    with contextlib.suppress(OSError, *GZIP_DAMAGE):
        blocks.extend(islice(read_blocks(log), max(most_blocks, 1)))
    return b"".join(blocks).decode(errors="replace")
