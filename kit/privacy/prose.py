"""The words that follow "password" in a sentence about one, and so are not one."""

from __future__ import annotations

import re

_WORDS = frozenset(
    """
    a about accepted access accounts again against already also an and any are argument arguments as at auth
    authentication based be been before below blank but by can cannot can't change changed characters check chars
    could configured contains correct database db default denied description did does doesn't email empty entry env
    environment error errors exists expected expired expires failed failure field file flag for format found from given
    has hash have here hidden host hostname if in incorrect input instead invalid is isn't it key least length loaded
    login long manager masked match may mismatch missing must name need needed needs no not of ok on one only option
    optional or parameter path please policy port present prompt protected provided raise redacted refused rejected
    required requires reset role saved server set short should size so specified stored strength string supplied that
    the then this to token too type undefined unknown unset updated url use used user username using valid value values
    return variable verified via was weak were when which while will with without would wrong you your
    """.split()  # noqa: SIM905
)
_INFLECTED = re.compile(r"[a-z]{3,}(?:ed|ing|tion|ly)")
_PUNCTUATION = ".,;:!?()[]"


def is_prose(word: str) -> bool:
    word = word.strip(_PUNCTUATION).lower()
    return word in _WORDS or (word.isdecimal() and len(word) < 4)


def may_be_prose(word: str) -> bool:
    return is_prose(word) or bool(_INFLECTED.fullmatch(word.strip(_PUNCTUATION)))
