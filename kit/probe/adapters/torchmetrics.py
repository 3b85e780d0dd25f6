"""Labels the collectives of a metric that syncs, and notes the script's own resets. The wrappers only look."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from .. import inert, stacks
from ..patching import Function, wrap
from .adapter import Adapter, ProbeParts


def _watch_metrics(parts: ProbeParts, module: ModuleType) -> None:
    from ..capture import torch_internals

    recorder, loops, values = parts.recorder, parts.loops, parts.values

    @wrap(module.Metric, "sync")
    def _sync(sync: Function, metric: Any, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.is_compiling():
            return sync(metric, *args, **kwargs)
        thread = recorder.local.state
        outer, thread.computing = thread.computing, metric
        try:
            return sync(metric, *args, **kwargs)
        finally:
            thread.computing = outer

    @recorder.guarded
    def note_reset(metric: Any) -> None:
        frame = stacks.outside_probe(sys._getframe())
        while frame and frame.f_code.co_name == "reset":  # a subclass's or a collection's
            frame = stacks.outside_probe(frame.f_back)
        kept = not values.is_stock and loops.steps_are_over  # by the fixed backend
        has_updates = inert.number(inert.attribute(metric, "_update_count"))
        if frame and stacks.is_users(frame.f_code) and has_updates and not kept:
            values.reset(values.metrics[id(metric)], metric, frame)

    @wrap(module.Metric, "reset")
    def _reset(reset: Function, metric: Any) -> Any:
        if not torch_internals.is_compiling() and id(metric) in values.metrics:
            note_reset(metric)
        return reset(metric)


TORCHMETRICS = Adapter(on_import={"torchmetrics.metric": _watch_metrics})
