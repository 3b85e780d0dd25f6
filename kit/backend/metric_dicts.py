"""Logged values as Lightning's three dictionaries show them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from .keys import KeyState

ViewName = Literal["callback", "log", "pbar"]
Views = dict[ViewName, dict[str, Any]]


def empty_views() -> Views:
    return {"callback": {}, "log": {}, "pbar": {}}


def appears_in(entry: KeyState, view: ViewName) -> bool:
    if view == "log":
        return entry.display.logger
    if view == "pbar":
        return entry.display.prog_bar
    return True


def show(
    views: Views, entry: KeyState, name: str, value: Tensor, for_callbacks: bool, scalar: Callable[[Tensor], Any]
) -> None:
    """Put a key's step or epoch value in the views. `name` has the suffix that tells which."""
    if entry.metric is not None and not entry.keeps_graph:
        value = value.detach()
    if for_callbacks:
        views["callback"][entry.name] = views["callback"][name] = value
    if entry.display.logger:
        views["log"][name] = value
    if entry.display.prog_bar:
        views["pbar"][name] = scalar(value)
