"""The callback's hooks, and the callback for one of Lightning's two packages."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from . import lightning_internals


class SwitchesBackend:
    @property
    def state_key(self) -> str:
        # It has no state, but one package takes the other's `state_dict` for an override and refuses equal keys.
        return f"SafeLogging@{id(self):x}"

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        if stage != "predict":
            lightning_internals.install(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        lightning_internals.uninstall(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        lightning_internals.uninstall(trainer, exception)


def callback_for(package: str) -> Any:
    """As `SafeLogging()`, which imports both packages: a job that uses one must not get the other."""
    return _class_for(package)()


@functools.cache
def _class_for(package: str) -> type:
    bases = SwitchesBackend, importlib.import_module(package).Callback
    # A Trainer that spawns its ranks pickles its callbacks, and this class cannot be found by name.
    return type("SafeLogging", bases, {"__reduce__": lambda callback: (callback_for, (package,))})
