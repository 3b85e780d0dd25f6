"""Makes text safe to show and to share: no home directories, environment variables or terminal codes."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from functools import lru_cache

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
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|(?:API|ACCESS|PRIVATE)_?KEY", re.IGNORECASE)
_VARIABLE = r"[A-Z][A-Z0-9_]+"
_ASSIGNMENT = re.compile(rf"""(?<![\w/-])({_VARIABLE})=(?!=)(?:"[^"\n]*"|'[^'\n]*'|\S+)""")
_LISTED = re.compile(rf"(?m)^((?:export |declare -x )?{_VARIABLE})=.+$")
_DICT_ITEM = re.compile(rf"""((["']){_VARIABLE}\2: )(?:"[^"\n]*"|'[^'\n]*')""")
_ENVIRON = re.compile(r"environ\(\{.*")
_SECRET_OPTION = re.compile(r"--?(?:[\w.-]*[_.-])?(?:token|secret|password|(?:api|access)[_-]?key)", re.IGNORECASE)


def printable(text: str) -> str:
    """`text` without terminal codes, and with no control character other than newline and tab."""
    return _UNPRINTABLE.sub("\ufffd", _LINE_BREAK.sub("\n", _TERMINAL_CODE.sub("", text)))


def scrub(text: str) -> str:
    """`text` with `~` for anyone's home directory, and without this process's secrets or unprintable characters."""
    text = printable(text)
    if len(text) >= 8:
        for secret in _secrets(tuple(os.environ)):
            text = text.replace(os.environ.get(secret) or HIDDEN, HIDDEN)
    if "/" not in text and "\\" not in text:
        return text
    home = os.path.expanduser("~").rstrip("/")
    if home.startswith("/"):
        text = re.sub(rf"{_PATH_START}{re.escape(home)}(?![\w-]|\.\w)", "~", text)
    return _ANY_HOME.sub("~", text)


def scrub_output(text: str) -> str:
    """`scrub`, for what a program printed: also hides the value of whatever looks like an environment variable."""
    text = _ENVIRON.sub(f"environ({HIDDEN})", scrub(text))
    text = _ASSIGNMENT.sub(rf"\1={HIDDEN}", _LISTED.sub(rf"\1={HIDDEN}", text))
    return _DICT_ITEM.sub(rf"\1{HIDDEN}", text)


def scrub_command(command: Sequence[str]) -> str:
    """A command line to paste into a shell, without home directories, variables' values or secret options."""
    words = []
    for before, word in zip(["", *command], command, strict=False):
        option, equals, _ = word.partition("=")
        if _SECRET_OPTION.fullmatch(before):
            word = HIDDEN
        elif equals and _SECRET_OPTION.fullmatch(option):
            word = f"{option}={HIDDEN}"
        word = _ASSIGNMENT.sub(rf"\1={HIDDEN}", scrub(word) if " " in option else _hide_assigned(scrub(word)))
        # Inside quotes the shell would not expand the tilde.
        words.append("~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word))
    return " ".join(words)


def _hide_assigned(word: str) -> str:
    return _LISTED.sub(rf"\1={HIDDEN}", word)


@lru_cache(maxsize=1)
def _secrets(names: tuple[str, ...]) -> list[str]:
    # A short value, such as TOKENIZERS_PARALLELISM's "false", is no secret and would match ordinary words.
    return [name for name in names if _SECRET_NAME.search(name) and len(os.environ[name]) >= 8]
