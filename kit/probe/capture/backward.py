"""Notes where a thread begins a backward pass, since autograd's own threads issue that pass's collectives for it."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from typing import Any

import torch

from .. import stacks
from ..recorder import Recorder


def watch_backward_passes(recorder: Recorder) -> None:
    name = "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"
    run = getattr(torch.autograd, name)
    code = inspect.unwrap(run).__code__
    in_engine = code, next((step.offset for step in dis.get_instructions(code) if step.argval == "run_backward"), 0)

    @functools.wraps(run)
    def traced_run(*args: Any, **kwargs: Any) -> Any:
        thread, passes = recorder.local.state.python_thread, recorder.labels.backward_passes
        if thread is None or thread in passes:
            return run(*args, **kwargs)
        try:
            passes[thread] = (in_engine, *stacks.steps_from(sys._getframe().f_back))
            return run(*args, **kwargs)
        finally:
            passes.pop(thread, None)

    setattr(torch.autograd, name, traced_run)
