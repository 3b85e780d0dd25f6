"""The names and limits of a run folder's files. docs/run-folder.md describes them."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from typing import Any

# Adding a field or a kind of entry to a JSON file needs no new number. Any other change does, and a migration.
FORMAT = 2

RUN_FILE = "run.json"
VERDICT_FILE = "verdict.json"
TRACE_FOLDER = "trace"
CALLS_SUFFIX = ".calls"
VALUES_SUFFIX = ".values"
STEPS_SUFFIX = ".steps"
WEIGHTS_SUFFIX = ".weights"
RING_SUFFIXES = (CALLS_SUFFIX, VALUES_SUFFIX, STEPS_SUFFIX, WEIGHTS_SUFFIX)
TABLE_SUFFIX = ".table"
WHERE_SUFFIX = ".where"
FAULTHANDLER_SUFFIX = ".faulthandler"
ENDS_SUFFIX = ".ends"
STRUCTURE_SUFFIX = ".structure"

RING_CAPACITY = 262_144
TABLE_LIMIT = 20_000
ENDS_LIMIT = 16 << 20
LOG_LIMIT = 16 << 20


def trace_name(launch: str, host: str, pid: int, number: int = 0) -> str:
    """`number` counts the worlds that one process has joined."""
    return f"{launch}-{zlib.crc32(host.encode()):08x}-{pid}-{number}"


def dump_file(stem: str) -> str:
    """Where faulthandler writes. `stem` is the path of any of the process's traces."""
    return stem.rpartition("-")[0] + FAULTHANDLER_SUFFIX


def replace_json(path: str, data: Any) -> None:
    """Write a file so that no reader sees half of it."""
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            json.dump(data, file, indent=2)
            file.write("\n")
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
