"""Remembers the secrets that this process has seen, to find them again where nothing marks them as such."""

from __future__ import annotations

import html
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

import markupsafe

from .secret_names import is_secret, secrecy_of
from .secret_patterns import Span, secret_arguments, secrets_in

# A shorter one would be found everywhere. Up to DISTINCTIVE, it counts only as a word of its own.
_SHORTEST, DISTINCTIVE = 4, 8
_MOST_FROM_A_TEXT, _MOST_SPELLINGS = 200, 5000
_SHORTEST_FRAGMENT = 6
_CUT_OFF = re.compile(r"\.\.\.|…|$", re.MULTILINE)

_secret_spelled: dict[str, str] = {}


def learn(secret: str) -> None:
    if len(secret) < _SHORTEST or secret in _secret_spelled or (secret.isdecimal() and len(secret) < 6):
        return
    lines = [line for line in re.split(r"\s*(?:\n|\\n)\s*", secret) if len(line) >= 2 * DISTINCTIVE]
    for spelling in (*_spellings(secret), *lines):
        if len(spelling) >= _SHORTEST:
            _secret_spelled[spelling] = secret
    while len(_secret_spelled) > _MOST_SPELLINGS:
        del _secret_spelled[next(iter(_secret_spelled))]


def learn_from_text(text: str) -> None:
    for secret in secrets_of_text(text):
        learn(secret)


def learn_from_command(command: Sequence[str]) -> None:
    for _, secret in secret_arguments(command):
        learn(secret)
    learn_from_text("\n".join(command))


def secrets_of_text(text: str) -> list[str]:
    found = dict.fromkeys(text[start:end] for start, end in secrets_in(text) if end - start >= _SHORTEST)
    return list(found)[:_MOST_FROM_A_TEXT]


def secrets_of_environment() -> list[str]:
    names = _telling_variables(tuple(os.environ))
    return [secret for name in names for secret in _secrets_of_variable(name, os.environ.get(name, ""))]


def known_in(text: str, shortest: int = _SHORTEST) -> Iterator[tuple[Span, str]]:
    """Where a known secret stands, or its start where a message was cut short, and which it is."""
    for spelling, secret in list(_secret_spelled.items()):
        opening = spelling[:_SHORTEST_FRAGMENT]
        if len(spelling) < shortest or opening not in text:
            continue
        for found in re.finditer(re.escape(opening), text):
            start = found.start()
            end = start + len(os.path.commonprefix([spelling, text[start : start + len(spelling)]]))  # noqa: RUF071
            if len(spelling) < DISTINCTIVE:
                is_it = end - start == len(spelling) and _is_whole_word(text, start, end)
            else:
                is_it = end - start == len(spelling) or _is_fragment(text, start, end)
            if is_it:
                yield (start, end), secret


def _is_whole_word(text: str, start: int, end: int) -> bool:
    return not re.search(r"\w", text[max(start - 1, 0) : start] + text[end : end + 1])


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


@lru_cache(maxsize=1)
def _telling_variables(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if secrecy_of(name) or secrets_of_text(os.environ.get(name, ""))]


@lru_cache(maxsize=256)
def _secrets_of_variable(name: str, value: str) -> list[str]:
    return [value] if len(value) >= _SHORTEST and is_secret(secrecy_of(name), value) else secrets_of_text(value)
