"""A run as plain data: what the readers produce, and all that diagnosis and views look at."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from . import layout
from .purposes import Purpose, classify

CALL_DTYPE = np.dtype([(name, "<" + code) for name, code in layout.CALL])
VALUE_DTYPE = np.dtype([(name, "<" + code) for name, code in layout.VALUE])

POINT_TO_POINT = frozenset({"send", "recv"})
# Waits that have no counterpart at the same position on the other ranks of their group.
UNPAIRED = POINT_TO_POINT | {"read"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""
    user: bool = False
    # For the user's frames: the loops around the line, outermost first, and the ifs and returns that can skip it.
    loops: tuple[int, ...] = ()
    branches: tuple[int, ...] = ()


Stack = tuple[Frame, ...]  # outermost frame first


class Moment(NamedTuple):
    """Where in the training loop something happened. Epochs count from 0 and steps from 1, as on the progress bar."""

    run: int = 0
    stage: int = layout.NO_STAGE
    phase: int = 0
    loader: int = 0
    epoch: int = -1
    step: int = 0
    eval_step: int = 0

    @classmethod
    def of(cls, record: Any) -> Moment:
        return cls(*(int(record[name]) for name in cls._fields))

    @property
    def evaluating(self) -> bool:
        return self.stage > layout.TRAIN

    @property
    def current_step(self) -> int:
        """The step of the innermost loop, or 0 outside its steps."""
        if self.evaluating:
            return 0 if self.phase & layout.EVAL_LOOP_DONE else self.eval_step
        return 0 if self.phase & layout.TRAIN_LOOP_DONE else self.step

    def __str__(self) -> str:
        loop = {layout.SANITY: "sanity check", layout.VALIDATE: "validation"}.get(self.stage, layout.STAGES[self.stage])
        parts = [f"epoch {self.epoch}"] if self.epoch >= 0 else []
        if self.current_step:
            parts.append(f"{loop + ' ' if self.evaluating else ''}step {self.current_step}")
        elif self.evaluating:
            parts.append(loop)
        return ", ".join(parts)


@dataclass(frozen=True)
class Group:
    """A process group. `ranks` are global; `timeout` is in seconds, where the script chose one."""

    name: str
    ranks: tuple[int, ...]
    backend: str = field(default="", compare=False)
    timeout: float | None = field(default=None, compare=False)

    @cached_property
    def _hash(self) -> int:
        return hash((self.name, self.ranks))

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Signature:
    """What a collective asks of its group. `root` and `peer` are global ranks."""

    op: str
    group: Group
    dtype: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()
    reduce: str = ""
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    on_device: bool = False


@dataclass(frozen=True)
class Site:
    """Why a collective was issued: the stack, the hook, and the key or metric behind it."""

    stack: Stack = ()
    hook: str = ""
    key: str = ""
    level: str = ""  # "step" or "epoch", for a key
    logged_at: Frame | None = None
    metric: str = ""  # the class of the metric being computed
    attribute: str = ""  # that metric's name in the module
    callback: str = ""
    meeting: str = ""
    handling: Failure | None = None

    @cached_property
    def purpose(self) -> Purpose:
        return classify(self)

    @cached_property
    def user_frames(self) -> Stack:
        """The user's frames, innermost first."""
        return tuple(frame for frame in reversed(self.stack) if frame.user)


@dataclass(frozen=True)
class Key:
    """One way in which a rank called `self.log`. For a reset of a logged metric, `line` is the reset."""

    name: str
    hook: str
    loader: int | None = None
    on_step: bool = False
    on_epoch: bool = False
    reduce: str = "mean"
    synced: bool = False
    ranks: tuple[int, ...] | None = None  # its sync_dist_group
    dtype: str = ""
    metric: str = ""
    line: Frame | None = None

    def reported_name(self, level: str) -> str:
        fork = f"_{level}" if self.on_step and self.on_epoch and level else ""
        return self.name + fork + ("" if self.loader is None else f"/dataloader_idx_{self.loader}")


@dataclass(frozen=True)
class Failure:
    """An exception or a fatal signal. `from_peer` means that a collective failed under it."""

    kind: str
    message: str = ""
    stack: Stack = ()
    time: int = 0
    from_peer: bool = False
    fatal: bool = True
    rank: int | None = None
    where: str = ""
    exits: bool = False  # the script went on to call sys.exit with a status other than 0


@dataclass(frozen=True)
class Collective:
    """One record of a trace, with its ids looked up."""

    rank: int
    index: int
    position: int
    signature: Signature
    site: Site
    moment: Moment
    elements: int
    start: int
    end: int
    state: int
    timed: bool
    thread: int

    @property
    def op(self) -> str:
        return self.signature.op

    @property
    def group(self) -> Group:
        return self.signature.group

    @property
    def purpose(self) -> Purpose:
        return self.site.purpose

    @property
    def where(self) -> str:
        return ", ".join(part for part in (self.site.hook, str(self.moment)) if part)


@dataclass(eq=False)
class Trace:
    """What one rank did. Times are nanoseconds since 1970, on the clock of the attempt's lowest rank.

    `calls` has the fields of `layout.CALL`, in the order issued; `site` and `signature` index the lists of those
    names. The collectives of a group that have the same `position` are paired, unless their op is in UNPAIRED.
    """

    rank: int
    world: int
    calls: np.ndarray = field(default_factory=lambda: np.zeros(0, CALL_DTYPE))
    sites: list[Site] = field(default_factory=list)
    signatures: list[Signature] = field(default_factory=list)
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, VALUE_DTYPE))
    keys: list[Key] = field(default_factory=list)
    dropped_calls: int = 0
    dropped_values: int = 0
    creations: list[tuple[Group, Site]] = field(default_factory=list)  # every new_group call, member or not
    destroyed: dict[Group, int] = field(default_factory=dict)  # and when
    left_at: Site | None = None  # where it destroyed its groups
    monitors: list[tuple[str, str]] = field(default_factory=list)  # key, and the class that watches it
    process: dict[str, Any] = field(default_factory=dict)  # host, pid, launch, started, versions, device...
    limits: list[str] = field(default_factory=list)  # what the probe could not see
    incomplete: str = ""  # why the trace stops early, if it does
    failure: Failure | None = None
    exit_status: int | None = None  # negative for a signal
    exit_time: int = 0
    killed_at: int = 0  # when a process of the job sent it SIGTERM or SIGKILL
    pulse: int = 0  # when the rank was last known to be alive
    flags: int = 0
    moment: Moment = field(default_factory=Moment)
    whereabouts: Site | None = None  # the main thread's hook and, once it has been quiet for a while, its stack
    last_rest: tuple[int, Stack] = (0, ())  # the latest such stack, and how many collectives came before it
    worker_stacks: list[Stack] = field(default_factory=list)

    @property
    def recorded(self) -> int:
        return self.dropped_calls + len(self.calls)

    def collective(self, index: int) -> Collective:
        record = self.calls[index]
        return Collective(
            rank=self.rank,
            index=int(index),
            signature=self.signatures[record["signature"]],
            site=self.sites[record["site"]],
            moment=Moment.of(record),
            timed=bool(record["timed"]),
            **{name: int(record[name]) for name in ("position", "elements", "start", "end", "state", "thread")},
        )

    @cached_property
    def streams(self) -> dict[Group, np.ndarray]:
        """For each group, the indices of this rank's paired collectives in it, by position."""
        groups = list(dict.fromkeys(signature.group for signature in self.signatures))
        numbers = {group: number for number, group in enumerate(groups)}
        by_signature = [-1 if each.op in UNPAIRED else numbers[each.group] for each in self.signatures]
        by_call = np.array(by_signature, np.int32)[self.calls["signature"]]
        by_call[self.calls["state"] == layout.WITHDRAWN] = -1
        streams = {group: np.flatnonzero(by_call == number).astype(np.int32) for group, number in numbers.items()}
        return {group: stream for group, stream in streams.items() if len(stream)}

    def at(self, group: Group, position: int) -> Collective | None:
        """This rank's collective at a position of a group, if the trace holds one."""
        stream = self.streams.get(group)
        if stream is None:
            return None
        positions = self.calls["position"]
        found = position - int(positions[stream[0]])
        if not (0 <= found < len(stream) and positions[stream[found]] == position):
            found = int(np.searchsorted(positions[stream], position))
        if found < len(stream) and positions[stream[found]] == position:
            return self.collective(stream[found])
        return None

    def last_position(self, group: Group) -> int:
        stream = self.streams.get(group)
        return -1 if stream is None else int(self.calls["position"][stream[-1]])


@dataclass(eq=False)
class Attempt:
    """The ranks that met in one world. A run has several after an elastic restart or a second spawn."""

    traces: dict[int, Trace]

    @property
    def world(self) -> int:
        return max((trace.world for trace in self.traces.values()), default=0)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.world) if rank not in self.traces]

    @property
    def complete(self) -> dict[int, Trace]:
        """The traces that do not stop early."""
        return {rank: trace for rank, trace in self.traces.items() if not trace.incomplete}

    @cached_property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(group for trace in self.traces.values() for group in trace.streams))

    def members(self, group: Group) -> list[Trace]:
        return [self.traces[rank] for rank in group.ranks if rank in self.traces]

    def paired(self, group: Group, position: int) -> list[Collective]:
        """Every rank's collective at a position of a group."""
        found = (trace.at(group, position) for trace in self.members(group))
        return [collective for collective in found if collective]


@dataclass
class Launch:
    """What one `ranktrace run` did. A run on several nodes has one for each."""

    id: str = ""
    command: list[str] = field(default_factory=list)  # the `ranktrace run ...` that reproduces it
    script: str = ""
    cwd: str = ""
    fix: bool = False
    ranks: int | None = None
    hardware: dict[str, Any] = field(default_factory=dict)
    started: int = 0
    ended: int = 0  # 0 while it runs, or if the launcher was killed
    status: int | None = None
    stopped: str = ""  # the outcome for which the launcher ended the job
    stopped_at: int = 0
    notes: list[str] = field(default_factory=list)  # overrides and fallbacks
    probe_faults: list[str] = field(default_factory=list)
    kept_findings: list[dict[str, Any]] = field(default_factory=list)  # made before the rings overwrote the evidence


@dataclass(eq=False)
class Recording:
    """Everything in a run folder, or in a folder of Flight Recorder dumps."""

    attempts: list[Attempt] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    stray_failures: list[Failure] = field(default_factory=list)  # of processes that never became a rank
    unreadable: list[str] = field(default_factory=list)
    from_dumps: bool = False
    read_by: str = ""  # the launch whose launcher read it, if one did

    @property
    def attempt(self) -> Attempt:
        """The attempt that decides the outcome: the last one that was distributed."""
        distributed = [attempt for attempt in self.attempts if attempt.world > 1]
        return (distributed or self.attempts or [Attempt({})])[-1]
