"""Learns a run's secrets wherever they are named, so that they are hidden where they are not."""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from ..format.launch import Launch, SecretPlace
from ..model.collective import Failure
from ..model.job_log import JobLog, Raised
from ..model.recording import Recording
from ..privacy.scrubber import Scrubber
from ..sources.compression import GZIP_DAMAGE
from ..sources.logs.blocks import BLOCK_BYTES, read_blocks
from ..sources.rank_output import end_of

# Of all of a run's output. A script prints its settings at the start, and a report shows the end.
_MOST_BLOCKS = (8 << 20) // BLOCK_BYTES
_LONGEST_SECRET = 16 << 10
_STRING = re.compile(r""""[^"\n]*"|'[^'\n]*'""")


def scrubber_for(folders: list[Path], recording: Recording) -> Scrubber:
    scrubber = Scrubber()
    for launch in recording.launches:
        scrubber.learn_from_command(launch.command)
        for secret in (*launch.printed_secrets, *_placed_secrets(folders, launch)):
            scrubber.learn(secret)
    messages, sources = _messages(recording), _source_lines(recording)
    outputs = _log_texts(recording.log) if recording.log else _output_texts(folders) if recording.launches else ()
    scrubber.learn_from_code("\n".join(sources))
    for text in chain(messages, outputs):
        scrubber.learn_from_text(text)
    scrubber.expect_quotations([*messages, *(string for line in sources for string in _STRING.findall(line))])
    return scrubber


def failures_of(recording: Recording) -> list[Failure]:
    return [*recording.stray_failures, *filter(None, (trace.exit.failure for trace in recording.traces))]


def read_place(folder: Path, place: SecretPlace) -> str:
    """Nothing, if the file has gone."""
    path = folder / place.file
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and 0 < place.length <= _LONGEST_SECRET:
            with path.open("rb") as file:
                file.seek(place.offset)
                return file.read(place.length).decode(errors="replace")
    return ""


def _placed_secrets(folders: list[Path], launch: Launch) -> Iterator[str]:
    """The nodes of a job may each have a folder, beneath those that were given."""
    name = glob.escape(f"launch-{launch.id}.json")
    for folder in folders if launch.secret_places and launch.id.isalnum() else ():
        record = next(folder.glob(name), None) or next(folder.rglob(name), None)
        yield from (read_place(record.parent, place) for place in launch.secret_places) if record else ()


def _messages(recording: Recording) -> list[str]:
    messages = {failure.message for failure in failures_of(recording)}
    if log := recording.log:
        events = [event for attempt in log.attempts for event in attempt.events]
        messages |= {event.message for event in events if isinstance(event, Raised)}
        messages |= {event.line.text for event in events}
    return sorted(messages)


def _source_lines(recording: Recording) -> list[str]:
    stacks = [failure.stack for failure in failures_of(recording)]
    stacks += [site.stack for trace in recording.traces for site in trace.sites]
    for attempt in recording.log.attempts if recording.log else ():
        stacks += [event.stack for event in attempt.all(Raised)]
    return sorted({frame.source for stack in stacks for frame in stack if frame.user})


def _log_texts(log: JobLog) -> Iterator[str]:
    yield from (_start_of(Path(file), _MOST_BLOCKS // len(log.files)) for file in log.files)
    yield from log.ends.values()


def _output_texts(folders: list[Path]) -> Iterator[str]:
    found = (log for folder in folders for name in ("rank*.log", "launch-*.log") for log in folder.rglob(name))
    logs = list(filter(Path.is_file, found))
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
