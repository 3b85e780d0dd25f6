"""Secrets that have been seen, so that they are found again where nothing marks them as such."""

from __future__ import annotations

import html
import json
import os
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

import markupsafe

from .named_values import Span
from .names import is_secret, secrecy_of
from .secret_patterns import secrets_in

HIDDEN = "<hidden>"
# A shorter one would be found everywhere. Up to DISTINCTIVE, it counts only as a word of its own.
_SHORTEST, DISTINCTIVE = 4, 8
MOST_FROM_A_TEXT, _MOST_SPELLINGS = 200, 5000
_SHORTEST_FRAGMENT = 6
_CUT_OFF = re.compile(r"\.\.\.|…|[)`]|$", re.MULTILINE)
_JOINED_BEFORE = re.compile(r"(?<!\\[nrt])(?<!%[0-9A-F]{2})(?<=\w)")


class KnownSecrets:
    def __init__(self) -> None:
        self._secret_spelled: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._secret_spelled)

    def add(self, secret: str) -> None:
        is_too_short = len(secret) < _SHORTEST or (secret.isdecimal() and len(secret) < 6)
        if is_too_short or secret in HIDDEN or HIDDEN in secret or secret in self._secret_spelled:
            return
        lines = [line.strip() for line in re.split(r"\n|\\n", secret) if len(line.strip()) >= 2 * DISTINCTIVE]
        for spelling in (*_spellings(secret), *lines):
            if len(spelling) >= _SHORTEST and len(self._secret_spelled) < _MOST_SPELLINGS:
                self._secret_spelled[spelling] = secret

    def update(self, other: KnownSecrets) -> None:
        self._secret_spelled |= other._secret_spelled

    def found_in(self, text: str) -> Iterator[tuple[Span, str]]:
        """Where a secret stands, or its start where a message was cut short, and which it is."""
        for spelling, secret in list(self._secret_spelled.items()):
            if spelling[:_SHORTEST_FRAGMENT] in text:
                yield from ((span, secret) for span in _places_of(spelling, text))


def secrets_of_text(text: str) -> list[str]:
    found = dict.fromkeys(text[start:end] for start, end in secrets_in(text) if end - start >= _SHORTEST)
    return list(found)[:MOST_FROM_A_TEXT]


def secrets_of_environment() -> list[str]:
    return [secret for name, value in list(os.environ.items()) for secret in _secrets_of_variable(name, value)]


def _places_of(spelling: str, text: str) -> Iterator[Span]:
    end = 0
    while (start := text.find(spelling, end)) >= 0:
        end = start + len(spelling)
        if len(spelling) >= DISTINCTIVE or _is_whole_word(text, start, end):
            yield start, end
    end = 0
    while len(spelling) >= DISTINCTIVE and (start := text.find(spelling[:_SHORTEST_FRAGMENT], end)) >= 0:
        end = start + len(os.path.commonprefix([spelling, text[start : start + len(spelling)]]))  # noqa: RUF071
        if end - start < len(spelling) and _is_fragment(text, start, end):
            yield start, end


def _is_whole_word(text: str, start: int, end: int) -> bool:
    return not _JOINED_BEFORE.match(text, start) and not re.match(r"\w", text[end : end + 1])


def _is_fragment(text: str, start: int, end: int) -> bool:
    is_ordinary_word = text[start:end].isalpha() and text[start + 1 : end].islower() and end - start < 12
    return bool(_CUT_OFF.match(text, end)) and not is_ordinary_word


def _spellings(secret: str) -> set[str]:
    """As it is, and as repr, JSON, a shell, a URL and HTML write it."""
    encoded = secret.encode(errors="replace")
    written = {repr(secret)[1:-1], json.dumps(secret)[1:-1], shlex.quote(secret).strip("'"), secret.strip("'\"")}
    written.add(re.sub(r"\\(.)", r"\1", secret))  # It may have been learnt from a repr.
    in_urls = {quote(encoded), quote(encoded, safe=""), quote_plus(encoded), unquote(secret)}
    return {secret, *written, *in_urls, html.escape(secret), str(markupsafe.escape(secret))}


@lru_cache(maxsize=1024)
def _secrets_of_variable(name: str, value: str) -> list[str]:
    return [value] if len(value) >= _SHORTEST and is_secret(secrecy_of(name), value) else secrets_of_text(value)
