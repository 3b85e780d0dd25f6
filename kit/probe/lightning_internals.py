"""Every private name of Lightning and torchmetrics that the probe relies on. The wrappers here only look."""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from . import layout, stacks, torch_internals
from .failures import Failures
from .loops import Loops
from .patching import Function, wrap
from .recorder import Recorder
from .values import Identity, Values

_STAGES = {"sanity_check": layout.SANITY, "validate": layout.VALIDATE, "test": layout.TEST}
_PLAIN_STRATEGIES = ("DDPStrategy", "DDPSpawnStrategy", "SingleDeviceStrategy")


def _find(package: str, *paths: str) -> Any:
    """The first of several "module:name" paths that this version has."""
    for path in paths:
        module, _, name = path.partition(":")
        found = getattr(sys.modules.get(f"{package}.{module}"), name, None)
        if found is not None:
            return found
    raise AttributeError(f"this version of {package} has no {paths[0]}")


def override_hardware(package: str, adjust: Callable[[dict[str, Any]], None]) -> None:
    """Let `adjust` edit the accelerator, devices and strategy that each Trainer or Fabric is given."""
    connectors = "trainer.connectors.accelerator_connector"
    owner = _find(
        package, f"{connectors}:_AcceleratorConnector", f"{connectors}:AcceleratorConnector", "connector:_Connector"
    )

    @wrap(owner, "__init__")
    def _(create: Function, connector: Any, *args: Any, **kwargs: Any) -> None:
        adjust(kwargs)
        create(connector, *args, **kwargs)


def move_strategy_to_cpu(strategy: Any) -> int | None:
    """Returns how many devices the strategy named, if it did."""
    devices = getattr(strategy, "_parallel_devices", None)
    for name in ("_accelerator", "_parallel_devices"):
        if hasattr(strategy, name):
            setattr(strategy, name, None)
    return len(devices) if devices else None


def add_fixed_backend(package: str) -> None:
    """Do what the entry point does, for an environment in which ranktrace is not installed."""
    module = sys.modules[f"{package}.trainer.connectors.callback_connector"]
    name = (
        "_load_external_callbacks" if hasattr(module, "_load_external_callbacks") else "_configure_external_callbacks"
    )

    @wrap(module, name)
    def _(load: Function, *args: Any) -> list[Any]:
        callbacks = load(*args)
        if _has_backend(callbacks):
            return callbacks
        entry = importlib.import_module("..backend.entry", __package__)
        factory = entry.pytorch_lightning_callbacks if package == "pytorch_lightning" else entry.lightning_callbacks
        return [*callbacks, *factory()]


def _has_backend(callbacks: list[Any]) -> bool:
    return any(kind.__name__ == "SafeLogging" for callback in callbacks for kind in type(callback).__mro__)


class LightningWatcher:
    def __init__(self, recorder: Recorder, loops: Loops, values: Values, failures: Failures) -> None:
        self._recorder, self._loops, self._values, self._failures = recorder, loops, values, failures
        self._trainer: Any = None
        self._module: Any = None
        self._stock_logging = True
        self._metric_names: dict[int, tuple[weakref.ref, str]] = {}
        recorder.current_hook = self._current_hook
        recorder.find_callback = _find_callback
        recorder.name_metric = self._name_metric

    def _current_hook(self) -> str:
        module = self._module
        return "" if module is None else module._current_fx_name or ""

    def _name_metric(self, metric: Any) -> str:
        known = self._metric_names.get(id(metric))
        if known and known[0]() is metric:
            return known[1]
        modules = () if self._module is None else self._module.named_modules()
        name = next((name for name, module in modules if module is metric), "")
        if name:
            self._metric_names[id(metric)] = weakref.ref(metric), name
        return name

    def watch(self, package: str) -> None:
        self._watch_runs(package)
        self._watch_loops(package)
        self._watch_results(package)

    def _watch_runs(self, package: str) -> None:
        @self._recorder.guarded
        def enter(trainer: Any, model: Any) -> int:
            self._module = getattr(model, "_orig_mod", model)
            self._trainer, self._stock_logging = trainer, not _has_backend(trainer.callbacks)
            stacks.adopt(type(self._module).__module__)
            self._values.start_run()
            return trainer.world_size

        @wrap(_find(package, "trainer.trainer:Trainer"), "_run")
        def _(run: Function, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            outer = self._trainer, self._module, self._stock_logging
            with self._loops.run(enter(trainer, model) or 1):
                try:
                    return run(trainer, model, *args, **kwargs)
                except Exception as error:
                    # Lightning's clean-up comes next. It may hang, or make the other ranks fail first.
                    if self._recorder.writer and "Tuner" not in type(error).__name__:
                        self._failures.record(error, callers=sys._getframe())
                    raise
                finally:
                    self._trainer, self._module, self._stock_logging = outer

    def _watch_loops(self, package: str) -> None:
        loops, guarded = self._loops, self._recorder.guarded
        fit = _find(package, "loops.fit_loop:_FitLoop", "loops.fit_loop:FitLoop")
        train = _find(package, "loops.training_epoch_loop:_TrainingEpochLoop", "loops.epoch:TrainingEpochLoop")
        evaluate = _find(package, "loops.evaluation_loop:_EvaluationLoop", "loops.dataloader:EvaluationLoop")

        def before(owner: Any, name: str, note: Callable[..., None]) -> None:
            note = guarded(note)

            @wrap(owner, name)
            def _(method: Function, *args: Any, **kwargs: Any) -> Any:
                note(*args, **kwargs)
                return method(*args, **kwargs)

        def fit_began(loop: Any) -> None:
            loops.begin_epoch(loop.trainer.current_epoch)
            self._note_strategy(loop.trainer)

        def train_steps_ended(loop: Any) -> None:
            loops.train_step(loop.epoch_loop.batch_progress.current.completed, loop_done=True)
            self._note_monitors(loop.trainer)

        before(fit, "reset", fit_began)
        before(fit, "on_advance_start", fit_began)
        before(fit, "on_advance_end", train_steps_ended)
        before(train, "advance", lambda loop, *_: loops.train_step(loop.batch_progress.current.ready + 1))
        before(
            train, "_build_kwargs", lambda loop, *_: loops.last_batch() if loop.batch_progress.is_last_batch else None
        )
        before(evaluate, "on_run_end", lambda loop: loops.end_evaluation_steps())
        if hasattr(evaluate, "_evaluation_step"):
            before(evaluate, "_store_dataloader_outputs", lambda loop: loops.end_evaluation_steps())
            before(
                evaluate,
                "_evaluation_step",
                lambda loop, _, batch, loader, *__: loops.evaluation_step(loader, batch + 1),
            )
        else:
            steps = _find(package, "loops.epoch:EvaluationEpochLoop")
            before(steps, "advance", lambda loop, *_: loops.evaluation_step(0, loop.batch_progress.current.ready + 1))

        @guarded
        def describe_evaluation(trainer: Any) -> tuple[int, bool]:
            stage = _STAGES.get(getattr(trainer.state.stage, "value", ""), layout.VALIDATE)
            self._note_strategy(trainer)
            in_fit = self._recorder.moment[1] == layout.TRAIN
            if in_fit:
                self._note_monitors(trainer)
            return stage, in_fit and trainer.fit_loop.epoch_loop.batch_progress.is_last_batch

        @wrap(train, "run")
        def _train(run: Function, *args: Any, **kwargs: Any) -> Any:
            anchor = self._recorder.anchor_at(sys._getframe())
            try:
                return run(*args, **kwargs)
            finally:
                self._recorder.anchor = anchor

        @wrap(evaluate, "run")
        def _(run: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
            with loops.evaluation(*describe_evaluation(loop.trainer) or (layout.VALIDATE, False)):
                return run(loop, *args, **kwargs)

    def _note_strategy(self, trainer: Any) -> None:
        """A finding must not promise a cure under a strategy that the fixed backend refuses."""
        kind = type(trainer.strategy)
        reduces = next(each.__name__ for each in kind.__mro__ if "reduce" in vars(each))
        if self._recorder.writer and (reduces not in _PLAIN_STRATEGIES or "DeepSpeed" in str(kind.__mro__)):
            self._recorder.add_once("facts", unfixable_strategy=kind.__name__)

    def _note_monitors(self, trainer: Any) -> None:
        plateaus = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
        watchers = [(config.monitor, config.scheduler) for config in plateaus]
        watchers += [(getattr(callback, "monitor", None), callback) for callback in trainer.callbacks]
        for key, watcher in watchers:
            if isinstance(key, str) and self._recorder.writer:
                self._recorder.add_once("monitor", key=key, by=type(watcher).__name__)

    def _watch_results(self, package: str) -> None:
        recorder, values = self._recorder, self._values
        result_class = _find(package, "trainer.connectors.logger_connector.result:_ResultMetric")
        reported = recorder.guarded(values.reported)

        @recorder.guarded
        def logged(result: Any, value: Any, batch_size: int) -> tuple[Identity, bool]:
            meta = result.meta
            sync, identity = meta.sync, _identity(meta)
            synced = bool(sync.should and not sync.rank_zero_only)
            options = (bool(meta.on_step), bool(meta.on_epoch), meta.reduce_fx.__name__, synced)
            values.logged(identity, value, batch_size, options, sync.group, result.has_reset)
            return identity, synced and meta.on_step and result.is_tensor

        @wrap(result_class, "forward")
        def _forward(forward: Function, result: Any, value: Any, batch_size: int) -> Any:
            identity, reduces_now = (self._stock_logging and logged(result, value, batch_size)) or (None, False)
            if not (identity and reduces_now):
                return forward(result, value, batch_size)
            recorder.reducing = (identity[1], "step", values.lines.get(identity))
            anchor = recorder.anchor_at(sys._getframe())
            try:
                forward(result, value, batch_size)
            finally:
                recorder.reducing, recorder.anchor = None, anchor
            return reported(identity, result._forward_cache, layout.REPORTED_STEP, recorder.moment)

        @wrap(result_class, "compute")
        def _compute(compute: Function, result: Any) -> Any:
            if not self._stock_logging:
                return compute(result)
            identity = _identity(result.meta)
            recorder.reducing = (identity[1], "epoch", values.lines.get(identity))
            try:
                value = compute(result)
            finally:
                recorder.reducing = None
            reported(identity, value, layout.REPORTED_EPOCH, recorder.moment)
            return value

    def watch_metrics(self, module: ModuleType) -> None:
        recorder, values = self._recorder, self._values

        @wrap(module.Metric, "sync")
        def _sync(sync: Function, metric: Any, *args: Any, **kwargs: Any) -> Any:
            if torch_internals.is_compiling():
                return sync(metric, *args, **kwargs)
            outer, recorder.computing = recorder.computing, metric
            try:
                return sync(metric, *args, **kwargs)
            finally:
                recorder.computing = outer

        @recorder.guarded
        def note_reset(metric: Any) -> None:
            frame: FrameType | None = sys._getframe(4)  # above the guard and the two frames of the wrapper
            while frame and frame.f_code.co_name == "reset":  # a subclass's or a collection's
                frame = frame.f_back
            kept = not self._stock_logging and self._loops.steps_are_over  # by the fixed backend
            if frame and stacks.is_users(frame.f_code) and metric._update_count and not kept:
                values.reset(values.metrics[id(metric)], metric, frame)

        @wrap(module.Metric, "reset")
        def _reset(reset: Function, metric: Any) -> Any:
            if not torch_internals.is_compiling() and id(metric) in values.metrics:
                note_reset(metric)
            return reset(metric)


def _identity(meta: Any) -> Identity:
    return meta.fx.partition(".")[0], meta.name, meta.dataloader_idx if meta.add_dataloader_idx else None


def _find_callback(frames: list[FrameType]) -> str:
    for frame in frames:
        if frame.f_code.co_name == "_call_callback_hooks" and (callback := frame.f_locals.get("callback")):
            return type(callback).__name__
    return ""
