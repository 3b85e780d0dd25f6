"""The remedies that every framework has, each under a name of its own."""

from __future__ import annotations

from typing import NamedTuple


class Cures(NamedTuple):
    """`marker` matches the paths of the framework's files. A remedy that it lacks is empty."""

    marker: str
    unused: str  # lets some parameters go without a gradient
    unwrap: str  # gives the module inside the DDP wrapper
    join: str  # lets ranks take different numbers of steps
    agree: str  # makes a decision the same on all ranks
