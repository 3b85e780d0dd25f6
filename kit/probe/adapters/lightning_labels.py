"""Labels a Trainer's collectives and values. The wrappers only look, and rely on private names of Lightning."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ...format.entries import FactsEntry, MonitorEntry
from ...format.loops import ValidationPlanEntry
from ...format.moment import Stage
from ...format.records import ValueKind
from .. import inert, inert_torch, stacks
from ..failures import Failures
from ..patching import Function, wrap, wrap_if_present
from ..recorder import OpenTrace, Recorder
from ..threads import Reducing
from .flags import WatchedFlag
from .lightning import find, has_backend
from .loops import Loops
from .values import KeyIdentity, LogOptions, Values, is_set, key_identity

_STAGES = {"sanity_check": Stage.SANITY, "validate": Stage.VALIDATE, "test": Stage.TEST}
_FIXABLE = ("DDPStrategy", "DDPSpawnStrategy", "SingleDeviceStrategy", "FSDPStrategy", "ModelParallelStrategy")
_REPORTED_STEP, _REPORTED_EPOCH = int(ValueKind.REPORTED_STEP), int(ValueKind.REPORTED_EPOCH)


class LightningLabels:
    def __init__(self, package: str, recorder: Recorder, loops: Loops, values: Values, failures: Failures) -> None:
        self._package, self._recorder, self._failures = package, recorder, failures
        self._loops, self._values = loops, values
        self._module: Any = None  # only during a call of the Trainer, which holds it too
        self._started_loops: set[int] = set()  # in this call of the Trainer
        self._loop_depth = 0
        self._metric_names: inert.Notes[str] = inert.Notes()
        self._descriptions: inert.Notes[tuple[KeyIdentity, LogOptions]] = inert.Notes()
        self._unfollowed = ""

    def _current_hook(self) -> str:
        module = self._module
        hook = None if module is None else inert_torch.state_of(module).get("_current_fx_name")
        return hook if type(hook) is str else ""

    def _name_metric(self, metric: Any) -> str:
        name = self._metric_names.get(metric)
        if not name:
            name = next((name for name, module in inert_torch.named_modules(self._module) if module is metric), "")
            self._metric_names.set(metric, name)
        return name

    def watch(self) -> None:
        """On a version that lacks a name, the collectives are still traced, and the trace says what it lacks."""
        parts = (
            (self._watch_runs, "a Trainer's hooks"),
            (self._watch_loops, "epochs and steps"),
            (self._watch_results, "logged values"),
        )
        for number, (watch, _) in enumerate(parts):
            try:
                watch()
            except AttributeError as error:  # Each part builds on those before it.
                lost = ", ".join(what for _, what in parts[number:])
                self._unfollowed = f"the probe cannot see {lost} in this version of {self._package} ({error})"
                self._recorder.on_open.append(self._note_unfollowed)
                if trace := self._recorder.trace:
                    self._note_unfollowed(trace)
                return

    def _note_unfollowed(self, trace: OpenTrace) -> None:
        trace.table.note_limit(self._unfollowed)

    def _watch_runs(self) -> None:
        recorder, values = self._recorder, self._values

        @recorder.guarded
        def enter(trainer: Any, model: Any) -> bool:
            self._module, self._started_loops, self._loop_depth = inert_torch.uncompiled(model), set(), 0
            values.is_stock = not has_backend(inert.attribute(trainer, "callbacks"))
            labels = recorder.labels
            labels.thread, labels.current_hook = threading.get_ident(), self._current_hook
            labels.find_callback, labels.name_metric = _find_callback, self._name_metric
            stacks.adopt(inert.text(inert.class_attribute(self._module, "__module__")) or "")
            values.start_run()
            return _is_distributed(_strategy_of(trainer))

        @wrap(find(self._package, "trainer.trainer:Trainer"), "_run")
        def _(run: Function, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            outer = self._module, self._started_loops, self._loop_depth, values.is_stock
            with self._loops.run(bool(enter(trainer, model))):
                try:
                    result = run(trainer, model, *args, **kwargs)
                    recorder.end_training(model)
                    return result
                except Exception as error:
                    # Lightning's clean-up comes next. It may hang, or make the other ranks fail first.
                    if recorder.trace and "Tuner" not in inert.class_name(error):
                        self._failures.record(error, callers=sys._getframe())
                    raise
                finally:
                    self._module, self._started_loops, self._loop_depth, values.is_stock = outer

    @contextmanager
    def _running(self, loop: Any) -> Iterator[None]:
        """A tuner runs a top-level loop several times in one call of the Trainer."""
        if not self._loop_depth:
            if id(loop) in self._started_loops:
                self._recorder.guarded(self._values.start_run)()
                self._loops.restart()
            self._started_loops.add(id(loop))
        self._loop_depth += 1
        try:
            yield
        finally:
            self._loop_depth -= 1

    def _before(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def noted(*args: Any, **kwargs: Any) -> Any:
            try:
                note(*args, **kwargs)
            except Exception as error:
                self._recorder.absorb(error)
            return method(*args, **kwargs)

        setattr(owner, name, noted)

    def _watch_loops(self) -> None:
        package, recorder, loops, before = self._package, self._recorder, self._loops, self._before
        fit = find(package, "loops.fit_loop:_FitLoop", "loops.fit_loop:FitLoop")
        train = find(package, "loops.training_epoch_loop:_TrainingEpochLoop", "loops.epoch:TrainingEpochLoop")
        evaluate = find(package, "loops.evaluation_loop:_EvaluationLoop", "loops.dataloader:EvaluationLoop")

        def fit_began(loop: Any) -> None:
            loops.begin_epoch(loop.epoch_progress.current.completed)
            self._note_strategy(loop.trainer)

        def train_steps_ended(loop: Any) -> None:
            loops.train_step(loop.epoch_loop.batch_progress.current.completed, loop_done=True)
            self._note_monitors(loop.trainer)

        def evaluation_step(
            loop: Any, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any = None
        ) -> None:
            loops.evaluation_step(dataloader_idx, batch_idx + 1 if dataloader_iter is None else None)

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
            before(evaluate, "_evaluation_step", evaluation_step)
        else:
            steps = find(package, "loops.epoch:EvaluationEpochLoop")
            before(steps, "advance", lambda loop, *_: loops.evaluation_step(0, loop.batch_progress.current.ready + 1))

        @recorder.guarded
        def describe_evaluation(trainer: Any) -> tuple[int, bool]:
            stage = _STAGES.get(inert.attribute(trainer, "state.stage._value_"), Stage.VALIDATE)
            self._note_strategy(trainer)
            in_fit = recorder.moment.stage == Stage.TRAIN
            if in_fit:
                self._note_monitors(trainer)
            return stage, in_fit and inert.attribute(trainer, "fit_loop").epoch_loop.batch_progress.is_last_batch

        @wrap(fit, "run")
        def _fit(run: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
            with self._running(loop):
                return run(loop, *args, **kwargs)

        @wrap(train, "run")
        def _train(run: Function, *args: Any, **kwargs: Any) -> Any:
            thread = recorder.local.state
            anchor = thread.anchor_at(sys._getframe())
            try:
                return run(*args, **kwargs)
            finally:
                thread.anchor, thread.above_anchor = anchor

        @wrap(evaluate, "run")
        def _(run: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
            with self._running(loop), loops.evaluation(*describe_evaluation(loop.trainer) or (Stage.VALIDATE, False)):
                return run(loop, *args, **kwargs)

    def _note_strategy(self, trainer: Any) -> None:
        """A finding must not promise a cure under a strategy that the fixed backend refuses."""
        classes, trace = inert.classes_of(_strategy_of(trainer)), self._recorder.trace
        reduces = next((name for name, namespace in classes if "reduce" in namespace), "")
        if trace and (reduces not in _FIXABLE or any("DeepSpeed" in name for name, _ in classes)):
            trace.table.add_once(FactsEntry(unfixable_strategy=classes[0][0]))

    def _note_monitors(self, trainer: Any) -> None:
        configs = inert.elements(inert.attribute(_strategy_of(trainer), "lr_scheduler_configs"))
        watchers = [(config.monitor, config.scheduler) for config in configs if is_set(config.reduce_on_plateau)]
        callbacks = inert.elements(inert.attribute(trainer, "callbacks"))
        watchers += [(inert.attribute(callback, "monitor"), callback) for callback in callbacks]
        for monitored, watcher in watchers:
            if (key := inert.text(monitored)) is not None and (trace := self._recorder.trace):
                trace.table.add_once(MonitorEntry(key, inert.class_name(watcher)))

    def _describe(self, result: Any) -> tuple[KeyIdentity, LogOptions]:
        """Lightning refuses to change a key's options, so they are read once. It copies `meta` at every call."""
        description = self._descriptions.get(result)
        if description is None:
            meta = result.meta
            synced = is_set(meta.sync.should) and not is_set(meta.sync.rank_zero_only)
            loader = meta.dataloader_idx if is_set(meta.add_dataloader_idx) else None
            options = LogOptions(is_set(meta.on_step), is_set(meta.on_epoch), meta.reduce_fx.__name__, synced)
            description = key_identity(meta.fx.partition(".")[0], meta.name, loader), options
            self._descriptions.set(result, description)
        return description

    def _watch_results(self) -> None:
        recorder, values = self._recorder, self._values
        result_class = find(self._package, "trainer.connectors.logger_connector.result:_ResultMetric")
        forward, compute = result_class.forward, result_class.compute
        describe, reported = recorder.guarded(self._describe), recorder.guarded(values.reported)

        @functools.wraps(forward)
        def traced_forward(result: Any, value: Any, batch_size: int) -> Any:
            reducing = None
            if values.is_stock:
                try:
                    identity, options = self._describe(result)
                    values.logged(identity, value, batch_size, options, result.meta.sync.group, result.has_reset)
                    if options.synced and options.on_step and result.is_tensor:
                        reducing = Reducing(identity.name, "step", values.lines.get(identity))
                except Exception as error:
                    recorder.absorb(error)
            if not reducing:
                return forward(result, value, batch_size)
            thread = recorder.local.state
            thread.reducing, anchor = reducing, thread.anchor_at(sys._getframe())
            try:
                forward(result, value, batch_size)
            finally:
                thread.reducing = None
                thread.anchor, thread.above_anchor = anchor
            return reported(identity, result._forward_cache, _REPORTED_STEP, recorder.moment)

        @functools.wraps(compute)
        def traced_compute(result: Any) -> Any:
            description = describe(result) if values.is_stock else None
            if not description:
                return compute(result)
            thread, identity = recorder.local.state, description[0]
            thread.reducing = Reducing(identity.name, "epoch", values.lines.get(identity))
            try:
                value = compute(result)
            finally:
                thread.reducing = None
            reported(identity, value, _REPORTED_EPOCH, recorder.moment)
            return value

        result_class.forward, result_class.compute = traced_forward, traced_compute


def _strategy_of(trainer: Any) -> Any:
    return inert.attribute(trainer, "_accelerator_connector.strategy")


def _is_distributed(strategy: Any) -> bool:
    """Its `world_size` would ask the cluster environment, which may be the script's own."""
    devices = inert.elements(inert.attribute(strategy, "_parallel_devices"))
    nodes = inert.number(inert.attribute(strategy, "_num_nodes")) or 1
    is_launched_by_others = inert.class_name(inert.attribute(strategy, "cluster_environment")) != "LightningEnvironment"
    return len(devices) * nodes > 1 or (bool(devices) and is_launched_by_others)


def _find_callback(frames: list[FrameType]) -> str:
    for frame in frames:
        if frame.f_code.co_name == "_call_callback_hooks" and (callback := frame.f_locals.get("callback")) is not None:
            return inert.class_name(callback)
    return ""


def watch_steering(package: str, recorder: Recorder) -> None:
    """The flag that stops a fit, and the plan for validation."""
    try:
        trainer_class = find(package, "trainer.trainer:Trainer")
        fit_loop = find(package, "loops.fit_loop:_FitLoop", "loops.fit_loop:FitLoop")
    except AttributeError:  # The labels say what this version hides.
        return
    if not hasattr(trainer_class, "should_stop"):
        trainer_class.should_stop = WatchedFlag(recorder, "trainer", "should_stop")

    @recorder.guarded
    def note_plan(trainer: Any) -> None:
        in_lightning_1 = inert.attribute(trainer, "num_training_batches")
        plan = (
            inert.attribute(trainer, "fit_loop.max_batches", in_lightning_1),
            inert.attribute(trainer, "val_check_batch"),
        )
        trace = recorder.trace
        # Each is infinite for a loader without a length.
        if trace and type(plan[0]) is int and type(plan[1]) is int and not trace.table.is_full(ValidationPlanEntry):
            trace.table.add_once(ValidationPlanEntry(recorder.moment.run, plan[0], plan[1]))

    @wrap_if_present(fit_loop, "on_advance_start")
    def _(begin_epoch: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin_epoch(loop, *args, **kwargs)
        note_plan(loop.trainer)
        return result
