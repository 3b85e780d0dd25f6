"""The one place that makes text safe to show and to share: no secrets, home directories or terminal codes."""

from __future__ import annotations

import contextlib
import html
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from .known_secrets import DISTINCTIVE, known_in, learn, learn_from_command, secrets_of_environment
from .secret_names import is_secret, secrecy_of
from .secret_patterns import Span, secret_arguments, secrets_by_shape, secrets_in

HIDDEN = "<hidden>"

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-Z]|[@-Z\\-_])")
_LINE_BREAK = re.compile(r"\r\n?")  # On a terminal, a carriage return would write over the line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Only absolute paths count, so that a key such as "wins/home/mean" is left alone. "-I/home/x" and "\n/home/x" do.
_PATH_START = r"(?:(?<![\w.~])(?<!:/)|(?<=-[A-Za-z])|(?<=\\[nrt]))"
_USER = r"[\w@$+-]+(?:\.[\w@$+-]+)*"
_ANY_HOME = re.compile(
    rf"{_PATH_START}(?:(?:/[\w.-]+){{0,4}}?/(?:home[s\d]?|Users)/{_USER}|/root(?![\w-]|\.\w))"
    rf"|\b[A-Za-z]:[\\/]+Users[\\/]+{_USER}"
)
_MARKUP = re.compile(r"(?is)(<script\b.*?</script>|<style\b.*?</style>|<[a-z/!][^<>]*>)")


@dataclass
class Tally:
    """The secrets that were hidden while a page was made."""

    secrets: set[str] = field(default_factory=set)
    is_partial: bool = False  # some were hidden before, by another process

    def __str__(self) -> str:
        count = max(len(self.secrets), self.is_partial)
        if not count:
            return "No value looked secret, so none was hidden."
        hidden = "1 secret value was hidden" if count == 1 else f"{count:,} secret values were hidden"
        return f"{'At least ' if self.is_partial else ''}{hidden} on this page."


_tally: ContextVar[Tally] = ContextVar("tally")


@contextlib.contextmanager
def counting_secrets() -> Iterator[None]:
    """Decorates what makes a page, so that `tally` is that page's."""
    token = _tally.set(Tally())
    try:
        yield
    finally:
        _tally.reset(token)


def tally() -> Tally | None:
    return _tally.get(None)


def printable(text: str) -> str:
    """`text` without terminal codes, and with no control character other than newline and tab."""
    return _UNPRINTABLE.sub("\ufffd", _LINE_BREAK.sub("\n", _TERMINAL_CODE.sub("", text)))


def without_secrets(text: str) -> str:
    """For the user's own terminal, where paths should stay as they are."""
    text = printable(text)
    return _hide(text, secrets_in(text), HIDDEN)


def scrub(text: str) -> str:
    """`text` as it may be shared. docs/sharing.md has the rules."""
    return _without_homes(without_secrets(text))


def scrub_html(markup: str) -> str:
    """Inside tags and scripts, where names mean something else, only what cannot be mistaken is hidden."""
    mark, pieces = html.escape(HIDDEN), _MARKUP.split(printable(markup))
    if mark in markup and (counted := tally()):
        counted.is_partial = True
    for index, piece in enumerate(pieces):
        if index % 2:
            pieces[index] = _without_homes(_hide(piece, secrets_by_shape(piece), mark, DISTINCTIVE))
        elif (shown := scrub(text := html.unescape(piece))) != text:
            pieces[index] = html.escape(shown)
    return "".join(pieces)


def scrub_setting(name: str, value: str) -> str:
    """For a table, where the name stands in another cell."""
    return _hide(value, [(0, len(value))], HIDDEN) if is_secret(secrecy_of(name), value) else scrub(value)


def scrub_command(command: Sequence[str]) -> str:
    """A command line to paste into a shell."""
    learn_from_command(command)
    words = list(command)
    for index, secret in secret_arguments(command):
        words[index] = words[index].removesuffix(secret) + HIDDEN
        _count(secret)
    # Inside quotes the shell would not expand the tilde.
    return " ".join(
        "~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word) for word in map(scrub, words)
    )


def _hide(text: str, spans: Iterable[Span], mark: str, shortest: int = 0) -> str:
    found = [(span, text[span[0] : span[1]]) for span in spans]
    for secret in (*secrets_of_environment(), *(secret for _, secret in found)):
        learn(secret)
    known = [(span, secret) for span, secret in known_in(text, shortest) if secret not in mark]
    pieces, done = [], 0
    # Of those that start together, the longest and then a known one says which secret it is.
    for (start, end), secret in sorted(known + found, key=lambda each: (each[0][0], -each[0][1])):
        if start >= done:
            pieces += [text[done:start], mark]
            _count(secret)
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _count(secret: str) -> None:
    if counted := tally():
        counted.secrets.add(secret)


def _without_homes(text: str) -> str:
    if "/" not in text and "\\" not in text:
        return text
    home = os.path.expanduser("~").rstrip("/")
    if home.startswith("/"):
        text = re.sub(rf"{_PATH_START}{re.escape(home)}(?![\w-]|\.\w)", "~", text)
    return _ANY_HOME.sub("~", text)
