"""Makes the steps of an Accelerate script its optimizer's, whatever it accumulates, and notes if it runs alone."""

from __future__ import annotations

from typing import Any

from ...format.loops import AloneEntry
from .. import inert
from ..patching import Function, wrap, wrap_if_present
from ..recorder import Recorder
from ..training.lines import users_line
from .steps import OptimizerSteps


def watch_accelerator(accelerator_class: Any, recorder: Recorder, steps: OptimizerSteps) -> None:
    @recorder.guarded
    def note_if_alone(accelerator: Any) -> None:
        if recorder.trace and inert.number(inert.attribute(accelerator, "state.num_processes")) == 1:
            recorder.trace.table.add_once(AloneEntry(users_line()))

    @wrap(accelerator_class, "__init__")
    def _make(initialize: Function, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        initialize(accelerator, *args, **kwargs)
        note_if_alone(accelerator)

    @wrap(accelerator_class, "prepare_model")
    def _prepare(prepare: Function, *args: Any, **kwargs: Any) -> Any:
        recorder.guarded(steps.start)()
        return prepare(*args, **kwargs)

    @wrap_if_present(accelerator_class, "_do_sync")
    def _accumulate(decide: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        # The previous batch was its step's last, even if the script skipped the update.
        if inert.attribute(accelerator, "gradient_state.sync_gradients") is True:
            steps.end_step()
        return decide(accelerator, *args, **kwargs)
