"""Reads the rings of a rank's steps and weights, which only a rank that trains a DDP module has."""

from __future__ import annotations

import contextlib
import struct
from pathlib import Path

import numpy as np

from ..format import files, records, training
from ..model.training import STEP_DTYPE, WEIGHT_DTYPE, Fingerprints
from .rings import UnreadableTraceError, has_impossible_time, read_ring

DAMAGED = "a rank's records of its steps or weights are cut off or damaged, and were compared only as far as they go"


def read_fingerprints(table: Path, tail: int | None) -> tuple[Fingerprints, bool]:
    """The rings' last `tail` records, and whether they are damaged."""
    steps, _, bad_steps = _read(table.with_suffix(files.STEPS_SUFFIX), STEP_DTYPE, tail)
    weights, dropped, bad_weights = _read(table.with_suffix(files.WEIGHTS_SUFFIX), WEIGHT_DTYPE, tail)
    return Fingerprints([], steps, weights, dropped), bad_steps or bad_weights


def _read(path: Path, dtype: np.dtype, tail: int | None) -> tuple[np.ndarray, int, bool]:
    try:
        ring = read_ring(path, {2: dtype}, tail)
    except (OSError, UnreadableTraceError) as error:
        return np.zeros(0, dtype), 0, not isinstance(error, FileNotFoundError)
    found = ring.records
    damaged = has_impossible_time(found)
    return found[: damaged.argmax()] if damaged.any() else found, ring.dropped, ring.cut or bool(damaged.any())


def read_brief_checks(weights: Path) -> dict[int, int]:
    """The checksums of a rank's latest checks, by those of their points."""
    with contextlib.suppress(OSError, struct.error), open(weights, "rb", buffering=0) as file:
        header = file.read(records.HEADER_SIZE)[training.BRIEF_CHECKS_OFFSET :]
        return {point: checksum for point, checksum in training.BRIEF_CHECK.iter_unpack(header) if point}
    return {}
