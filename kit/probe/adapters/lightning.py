"""Lightning's adapter. Where the user asks, it changes a Trainer's hardware and adds the fixed backend."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from .. import inert
from ..patching import Function, wrap
from .adapter import Adapter, ProbeParts

REMAKES_LOADERS, SAMPLED_ROWS = "_reinstantiate_wrapped_cls", "dataset._sampler_list"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def find(package: str, *paths: str) -> Any:
    """The first of several "module:name" paths that this version has."""
    for path in paths:
        module, _, name = path.partition(":")
        found = getattr(sys.modules.get(f"{package}.{module}"), name, None)
        if found is not None:
            return found
    raise AttributeError(f"this version of {package} has no {paths[0]}")


def follow_hardware_options(parts: ProbeParts, module: ModuleType) -> None:
    """Apply --ranks and --device to the accelerator, devices and strategy that each Trainer or Fabric is given."""
    if not parts.settings.ranks and parts.settings.device == "auto":
        return
    from .lightning_hardware import Overrides

    package, adjust = module.__name__, Overrides(parts.settings).adjust
    connectors = "trainer.connectors.accelerator_connector"
    owner = find(
        package, f"{connectors}:_AcceleratorConnector", f"{connectors}:AcceleratorConnector", "connector:_Connector"
    )

    @wrap(owner, "__init__")
    def _(create: Function, connector: Any, *args: Any, **kwargs: Any) -> None:
        adjust(kwargs)
        create(connector, *args, **kwargs)


def move_strategy_to_cpu(strategy: Any) -> int | None:
    """Returns how many devices the strategy named, if it did."""
    devices = inert.elements(inert.attribute(strategy, "_parallel_devices"))
    stored = inert.attributes(strategy)
    stored.update(dict.fromkeys(stored.keys() & {"_accelerator", "_parallel_devices"}))
    return len(devices) or None


def _add_fixed_backend(package: str) -> None:
    """Do what the entry point does, for an environment in which ranktrace is not installed."""
    module = sys.modules[f"{package}.trainer.connectors.callback_connector"]
    name = (
        "_load_external_callbacks" if hasattr(module, "_load_external_callbacks") else "_configure_external_callbacks"
    )

    @wrap(module, name)
    def _(load: Function, *args: Any) -> list[Any]:
        callbacks = load(*args)
        if has_backend(callbacks):
            return callbacks
        entry = importlib.import_module("...backend.entry", __package__)
        factory = entry.pytorch_lightning_callbacks if package == "pytorch_lightning" else entry.lightning_callbacks
        return [*callbacks, *factory()]


def has_backend(callbacks: list[Any]) -> bool:
    return any(
        name == "SafeLogging" for callback in inert.elements(callbacks) for name, _ in inert.classes_of(callback)
    )


def _watch_trainer(parts: ProbeParts, module: ModuleType) -> None:
    from .lightning_labels import LightningLabels, watch_steering

    follow_hardware_options(parts, module)
    if parts.settings.fix:
        _add_fixed_backend(module.__name__)
    LightningLabels(module.__name__, parts.recorder, parts.loops, parts.values, parts.failures).watch()
    watch_steering(module.__name__, parts.recorder)


LIGHTNING = Adapter(
    on_import=dict.fromkeys(_PACKAGES, _watch_trainer),
    packages=_PACKAGES,
    sampled_rows=SAMPLED_ROWS,
    remakes_loaders_in=REMAKES_LOADERS,
)
