"""Shortens home directories, which name their users."""

from __future__ import annotations

import os
import re

# Only absolute paths count, so that a key such as "wins/home/mean" is left alone. "-I/home/x" and "\n/home/x" do.
_PATH_START = r"(?:(?<![\w.~])(?<!:/)|(?<=-[A-Za-z])|(?<=\\[nrt]))"
_USER = r"[\w@$+-]+(?:\.[\w@$+-]+)*"
_ANY_HOME = re.compile(
    rf"{_PATH_START}(?:(?:/[\w.-]+){{0,4}}?/(?:home[s\d]?|Users)/{_USER}|/root(?![\w-]|\.\w))"
    rf"|\b[A-Za-z]:[\\/]+Users[\\/]+{_USER}"
)


def without_homes(text: str) -> str:
    if "/" not in text and "\\" not in text:
        return text
    home = os.path.expanduser("~").rstrip("/")
    if home.startswith("/"):
        text = re.sub(rf"{_PATH_START}{re.escape(home)}(?![\w-]|\.\w)", "~", text)
    return _ANY_HOME.sub("~", text)
