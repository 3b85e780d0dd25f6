"""Follows the life of process groups: the default group's creation is where a process becomes a rank."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import dispatcher, layout, torch_internals
from .collectives import Collectives, Request
from .failures import Failures
from .patching import Function, wrap
from .pulse import Pulse
from .python_calls import LIMIT, PythonCalls
from .recorder import Call, Recorder


class Groups:
    def __init__(self, recorder: Recorder, pulse: Pulse, failures: Failures) -> None:
        self._recorder, self._pulse, self._failures = recorder, pulse, failures
        self._collectives = Collectives(recorder)
        self._python_calls: PythonCalls | None = None
        self._capturing = False

    def watch(self, module: ModuleType) -> None:
        """`module` is torch.distributed.distributed_c10d, before torch.distributed has copied its names."""
        recorder = self._recorder
        began, destroying = recorder.guarded(self._creation_began), recorder.guarded(self._destroying)

        @wrap(module, torch_internals.CREATE_GROUP)
        def _create(create: Function, *args: Any, **kwargs: Any) -> Any:
            call = began(create, args, kwargs)
            try:
                created = create(*args, **kwargs)
            except BaseException as error:
                if call:
                    recorder.fail(call, error)
                raise
            if call:
                recorder.finish(call)
            return created

        @wrap(module, "destroy_process_group")
        def _destroy(destroy: Function, group: Any = None) -> Any:
            destroying(group)
            return destroy(group)

        if not torch_internals.has_dispatcher_ops():
            for name in ("init_process_group", "new_group"):
                wrap(module, name)(self._then(recorder.guarded(self._created)))

    @staticmethod
    def _then(afterwards: Callable[[Any], None]) -> Function:
        def around(create: Function, *args: Any, **kwargs: Any) -> Any:
            group = create(*args, **kwargs)
            afterwards(group)
            return group

        return around

    def _created(self, group: Any) -> None:
        if self._python_calls:
            self._python_calls.created(torch_internals.default_group() if group is None else group)

    def _creation_began(self, create: Function, args: tuple, kwargs: dict[str, Any]) -> Call | None:
        recorder = self._recorder
        given = torch_internals.creation_arguments(create, args, kwargs)
        if given["is_default"]:
            self._become_rank(given["rank"], len(given["ranks"]))
        if not recorder.writer or recorder.meeting or recorder.writer.is_full("group"):
            return None
        name = given["name"] or torch_internals.next_group_name()
        channel = self._collectives.register(name, given["ranks"], given["backend"], given["timeout"])
        recorder.add("creation", group=channel.id, site=recorder.site(sys._getframe())[0])
        if given["rank"] is None:  # Not a member: it only keeps the groups' numbering in step.
            return None
        return self._collectives.begin(sys._getframe(), channel, Request("new_group", []))

    def _become_rank(self, rank: int, world: int) -> None:
        recorder, environment = self._recorder, os.environ
        recorder.settings.route_output(rank)
        restarts, allowed = (int(environment.get(f"TORCHELASTIC_{name}", 0)) for name in _RESTART_VARIABLES)
        recorder.open(rank, world, meets_at=environment.get("MASTER_PORT", ""), may_restart=restarts < allowed)
        if not self._capturing:
            self._capturing = True
            self._start_capture()
        if self._python_calls:
            recorder.note_limit(LIMIT)

    def _start_capture(self) -> None:
        recorder = self._recorder
        if torch_internals.has_dispatcher_ops():
            dispatcher.install(self._collectives)
        else:
            self._python_calls = PythonCalls(self._collectives)
            self._pulse.infer_wait = self._python_calls.infer_wait
        self._collectives.watch_waits()
        reducer = torch_internals.c10d().Reducer

        @wrap(reducer, torch_internals.EACH_FORWARD)
        def _(prepare: Function, *args: Any) -> Any:
            # Outside a Trainer, a step is a forward pass of DDP with gradients on.
            if recorder.moment[1] == layout.NO_STAGE and not recorder.moment[0]:
                recorder.moment = (*recorder.moment[:5], recorder.moment[5] + 1, 0)
            return prepare(*args)

        torch_internals.never_inline(getattr(reducer, torch_internals.EACH_FORWARD))
        package = __name__.partition(".")[0]
        ours = (f"{package}.probe", f"{package}.format")
        torch_internals.hide_from_compiler(
            package, [each for name, each in sys.modules.items() if name.startswith(ours)]
        )

    def _destroying(self, group: Any) -> None:
        recorder = self._recorder
        if not recorder.writer or recorder.writer.is_full("destroyed"):
            return
        name = None if group is None else torch_internals.group_name(group)
        if group is None or (name is not None and group is torch_internals.default_group()):
            if isinstance(error := sys.exc_info()[1], Exception):  # in a `finally`, long before any hook sees it
                self._failures.record(error)
            recorder.release()
            destroyed = None
        elif channel := recorder.interned.get(("group", name)):
            destroyed = channel.id
        else:
            return
        recorder.add("destroyed", group=destroyed, site=recorder.site(sys._getframe())[0], time=time.time_ns())


_RESTART_VARIABLES = ("RESTART_COUNT", "MAX_RESTARTS")
