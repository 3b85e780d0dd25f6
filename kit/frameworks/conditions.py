"""Judges from its text whether a condition of the script's can differ between ranks."""

from __future__ import annotations

import re

_BY_RANK = re.compile(
    r"(?<!lora_)rank|process_(index|zero)|global_zero|(main|last)_process|is_(main|first|last)\b|stage_(index|id)"
    r"|master|leader|chief|primary|\b(gpu|gpu_id|proc_id)\b|\.should_(save|log)\b",
    re.IGNORECASE,
)
# The usual ways to ask whether the job is distributed at all.
_TRUE_ON_ALL = re.compile(r"[\w.]*rank(\(\))? (!= -1|> -1|>= 0|is not None)", re.IGNORECASE)
_COUNTS = re.compile(r"step|iter|epoch|idx|index|count|batch|\b[in]\b", re.IGNORECASE)
_MEASURES = re.compile(r"loss|time|best|patience|improve|stop|nan|finite", re.IGNORECASE)


def depends_on_rank(condition: str) -> bool:
    return bool(_BY_RANK.search(_TRUE_ON_ALL.sub("", condition)))


def may_differ(condition: str) -> bool:
    """A limit on the count of steps is the same everywhere. What a rank measures need not be."""
    is_a_limit = _COUNTS.search(condition) and not _MEASURES.search(condition)
    return depends_on_rank(condition) or bool(condition and not is_a_limit)
