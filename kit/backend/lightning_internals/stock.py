"""One Lightning package: what it must be for the backend to run, and the behaviour that the backend borrows from it."""

from __future__ import annotations

import importlib
import os
import re
import time
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .. import torch_internals
from ..entries import Entry, Key
from ..errors import SafeLoggingError

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_VERSIONS = {(1, 7), (2, 2), (2, 3), (2, 4), (2, 5), (2, 6)}
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "DDPSpawnStrategy")
# These derive from the strategies above, but shard the model or bring their own collectives.
_OTHER_STRATEGIES = re.compile("DeepSpeed|Sharded|XLA|TPU|HPU|IPU|Bagua|DDP2")
_TURN_OFF = "Remove the callback, or unset RANKTRACE_FIX."


class StockLightning:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        modules = [cls.__module__ for cls in type(trainer).__mro__]
        self.package = next(name for name in PACKAGES if any(module.startswith(f"{name}.") for module in modules))
        self.root = importlib.import_module(self.package)
        self.version = tuple(int(number) for number in re.findall(r"\d+", self.root.__version__)[:2])
        self.is_legacy = self.version < (2, 0)
        self._refuse_unsupported()
        self._result = self._module("trainer.connectors.logger_connector.result")
        self.batch_size = self._module("utilities.data").extract_batch_size
        connector = self._module("trainer.connectors.logger_connector.logger_connector")
        self._scalars = connector.metrics_to_scalars if self.is_legacy else connector.convert_tensors_to_scalars
        self._advised: set[Key] = set()

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")

    def _refuse_unsupported(self) -> None:
        strategy = self._trainer.strategy
        if self.version not in _VERSIONS:
            raise SafeLoggingError(
                f"SafeLogging supports Lightning 2.2 to 2.6 and 1.7, not {self.root.__version__}. {_TURN_OFF}"
            )
        names = [cls.__name__ for cls in type(strategy).__mro__ if cls.__module__.startswith(f"{self.package}.")]
        if not set(names) & set(_STRATEGIES) or any(map(_OTHER_STRATEGIES.search, names)):
            raise SafeLoggingError(
                f"SafeLogging supports DDP and single-device strategies, not {type(strategy).__name__}. {_TURN_OFF}"
            )
        if self._trainer.world_size > 1:
            reducer = next(cls for cls in type(strategy).__mro__ if "reduce" in vars(cls))
            if not reducer.__module__.startswith(f"{self.package}."):
                raise SafeLoggingError(
                    f"SafeLogging would bypass {reducer.__name__}.reduce, so values could be wrong. {_TURN_OFF}"
                )
            if not torch_internals.has_gloo():
                raise SafeLoggingError(f"SafeLogging needs a build of torch with Gloo. {_TURN_OFF}")
        if self.is_legacy and os.environ.get("PL_FAULT_TOLERANT_TRAINING", "0").lower() not in ("0", "disabled"):
            raise SafeLoggingError(f"SafeLogging does not support fault-tolerant training. {_TURN_OFF}")

    def new_collection(self, training: bool) -> Any:
        return self._result._ResultCollection(training)

    def scalar(self, value: Tensor) -> Any:
        return value.item() if value.numel() == 1 else self._scalars(value)

    def reject_result(self, name: str, result: Any) -> None:
        self._read_through_stock(name, result, is_tensor=False)
        raise SafeLoggingError(f"The Metric logged as {name!r} gave a {type(result).__name__}, not a tensor.")

    def advise_sync(self, entry: Entry) -> None:
        """Let Lightning warn, as it would have, of an epoch value that lacks `sync_dist`."""
        if entry.key not in self._advised and not entry.asked_to_sync:
            self._advised.add(entry.key)
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                self._read_through_stock(entry.key.name, None, is_tensor=True)

    def _read_through_stock(self, name: str, result: Any, is_tensor: bool) -> None:
        meta = self._result._Metadata("", name)
        meta.sync = self._result._Sync()
        item = self._result._ResultMetric(meta, is_tensor)
        if is_tensor:
            item.update(torch.zeros(()), 1)
        item._computed = result
        self._result._ResultCollection._get_cache(item, False)

    def find_metric(self, attribute: str | None) -> Metric | None:
        found = dict(self._trainer.lightning_module.named_modules(remove_duplicate=False)).get(attribute)
        return found if isinstance(found, Metric) else None

    def all_metrics(self) -> list[Metric]:
        return [module for module in self._trainer.lightning_module.modules() if isinstance(module, Metric)]

    def device(self) -> torch.device:
        return self._trainer.lightning_module.device

    def may_log_in(self, hook: str) -> bool:
        """Whether any implementation of a hook is not Lightning's own."""
        own = tuple(f"{name}." for name in PACKAGES)
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]
        return not all(str(getattr(getattr(owner, hook), "__module__", "")).startswith(own) for owner in owners)

    def is_progress_bar(self, callback: Any) -> bool:
        callbacks = self.root.callbacks
        return isinstance(callback, callbacks.ProgressBarBase if self.is_legacy else callbacks.ProgressBar)

    def validation_period(self) -> float | None:
        """The seconds between validation runs, where `val_check_interval` is a time."""
        return getattr(self._trainer, "_val_check_time_interval", None)

    def is_time_to_validate(self) -> bool:
        period = self.validation_period()
        return period is not None and time.monotonic() - self._trainer._last_val_time >= period

    def restart_validation_clock(self) -> None:
        if self.validation_period() is not None:
            self._trainer._last_val_time = time.monotonic()

    def logged_evaluation_steps(self, loop: Any) -> Any:
        """By dataloader, the step number of the next evaluation row."""
        return loop.epoch_loop._dl_batch_idx if self.is_legacy else loop._seen_batches_per_dataloader
