"""The bytes and file names of a run folder. docs/run-folder.md describes them; changing one needs a new FORMAT."""

from __future__ import annotations

import struct
import zlib

FORMAT = 1

RUN_FILE = "run.json"
VERDICT_FILE = "verdict.json"
TRACE_FOLDER = "trace"
CALLS_SUFFIX = ".calls"
VALUES_SUFFIX = ".values"
TABLE_SUFFIX = ".table"
WHERE_SUFFIX = ".where"
FAULTHANDLER_SUFFIX = ".faulthandler"
ENDS_SUFFIX = ".ends"

RING_CAPACITY = 262_144
TABLE_LIMIT = 20_000
ENDS_LIMIT = 16 << 20
# A rank that issues more collectives than this after a failure has carried on from it.
CLEAN_UP_COLLECTIVES = 2

Fields = tuple[tuple[str, str], ...]

# Where in the training loop a record was made. Steps count from 1, and are 0 before the first.
MOMENT: Fields = (
    ("run", "H"),
    ("stage", "B"),
    ("phase", "B"),
    ("loader", "B"),
    ("epoch", "i"),
    ("step", "I"),
    ("eval_step", "I"),
)
STAGES = ("", "train", "sanity", "validate", "test", "predict")
NO_STAGE, TRAIN, SANITY, VALIDATE, TEST, PREDICT = range(len(STAGES))
# Bits of `phase`.
TRAIN_LOOP_DONE, EVAL_LOOP_DONE, LAST_BATCH = 1, 2, 4
NO_MOMENT = (0, NO_STAGE, 0, 0, -1, 0, 0)

CALL: Fields = (
    ("end", "q"),
    ("state", "B"),
    ("timed", "B"),
    ("thread", "B"),
    *MOMENT,
    ("start", "q"),
    ("elements", "q"),
    ("position", "I"),
    ("site", "I"),
    ("signature", "I"),
)
# OUTSTANDING is an async op that nothing waits for yet. WITHDRAWN takes back a record that was only inferred.
OUTSTANDING, WAITING, DONE, FAILED, WITHDRAWN = range(1, 6)
STATES = ("", "outstanding", "waiting", "done", "failed", "withdrawn")

VALUE: Fields = (
    ("kind", "B"),
    *MOMENT,
    ("key", "I"),
    ("count", "I"),
    ("time", "q"),
    ("value", "d"),
    ("weight", "d"),
    ("total", "d"),
    ("total_weight", "d"),
    ("magnitude", "d"),
)
LOGGED, REPORTED_STEP, REPORTED_EPOCH, RESET = range(1, 5)

MAGIC = b"ranktrc\n"
HEADER_SIZE = 128
PREAMBLE = struct.Struct("<8sIIQ")  # magic, format, record size, capacity
COUNT = struct.Struct("<Q")
COUNT_OFFSET = PREAMBLE.size
FAULT_OFFSET = COUNT_OFFSET + COUNT.size
PULSE_OFFSET = FAULT_OFFSET + 8
# What the probe's own thread keeps up to date: the time, a site that names the current hook, and these flags.
PULSE: Fields = (("time", "q"), ("site", "I"), ("flags", "I"), *MOMENT)
BLOCKED, OTHER_THREADS, EXITING = 1, 2, 4


def trace_name(launch: str, host: str, pid: int, number: int = 0) -> str:
    """`number` counts the worlds that one process has joined."""
    return f"{launch}-{zlib.crc32(host.encode()):08x}-{pid}-{number}"


def packer(fields: Fields) -> struct.Struct:
    return struct.Struct("<" + "".join(code for _, code in fields))
