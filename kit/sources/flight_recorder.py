"""Reads a folder of PyTorch Flight Recorder dumps, one file a rank, into the same model as a run folder."""

from __future__ import annotations

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..errors import RanktraceError
from ..format import ownership
from ..format.entries import Frame, Process
from ..format.records import State
from ..model.collective import POINT_TO_POINT, Collective, Communicator, Signature, Site
from ..model.purposes import ClassifyStack
from ..model.recording import Attempt, Recording
from ..model.trace import CALL_DTYPE, Trace
from . import decoding, plain_data
from .one_stream import assume_one_stream

LIMIT = (
    "read from Flight Recorder dumps, which hold no keys, hooks, steps or values; "
    "each rank is taken to be blocked in its oldest unfinished collective"
)
IN_FLIGHT = (
    "a collective that all its ranks had begun alike was still open in a dump, and is taken to have finished; "
    "if the job hung there, look at the network"
)
# The first that occurs in a dump's name for an op, once its underscores are gone.
_OPS = (
    "barrier",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)
_DTYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"},
    **{"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
}
_LARGEST_RANK = 1 << 20
Dump = dict[str, Any]
DAMAGE = (*decoding.DAMAGE, AttributeError)


def typed(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and abs(value) >= 1 << 63):
        raise TypeError(f"{value!r:.40} is not a {kind.__name__}")
    return value


def integers(values: Any) -> tuple[int, ...]:
    return msgspec.convert(values, tuple[int, ...])


def read_dumps(folder: Path, classify: ClassifyStack) -> Recording:
    dumps, unreadable = _load_all(folder)
    if not dumps:
        raise RanktraceError(
            unreadable[0] if unreadable else f"{folder} is neither a run folder nor a folder of Flight Recorder dumps"
        )
    path = folder
    try:
        configured: dict[str, tuple[int, ...]] = {}
        users: dict[str, set[int]] = defaultdict(set)
        for rank, (path, dump) in dumps.items():  # noqa: B007 - the error names the path
            configured |= _configured_groups(dump)
            for entry in dump["entries"]:
                users[_group_name(entry)].add(rank)
        world = 1 + max([*dumps, *(max(ranks) for ranks in configured.values())])
        # Gloo does not file its groups under their names. The default group is everyone; another is its users.
        members = (
            {name: tuple(sorted(ranks)) for name, ranks in users.items()} | {"0": tuple(range(world))} | configured
        )
        traces = {}
        for rank, (path, dump) in sorted(dumps.items()):
            traces[rank] = _TraceBuilder(rank, world, members).build(dump, classify)
            traces[rank].path = path
    except DAMAGE:
        raise RanktraceError(f"{path} is not a Flight Recorder dump that this ranktrace can read") from None
    attempt = Attempt(traces)
    _close_unretired(attempt)
    for trace in traces.values():
        trace.calls["state"][np.flatnonzero(trace.calls["state"] == State.OUTSTANDING)[:1]] = State.WAITING
    _reopen_timed_out(attempt)
    for trace in traces.values():
        assume_one_stream(trace)
    return Recording([attempt], unreadable=unreadable, from_dumps=True)


def _load_all(folder: Path) -> tuple[dict[int, tuple[Path, Dump]], list[str]]:
    dumps: dict[int, tuple[Path, Dump]] = {}
    unreadable = []
    # The pickle of a rank comes before its JSON, since only it has stacks.
    for path in sorted(folder.iterdir(), key=lambda path: (path.suffix == ".json", path.name)):
        found = re.search(r"rank[_-]?(\d+)", path.name) or re.search(r"(\d+)(?:\.[a-z]+)*$", path.name)
        if not found or int(found[1]) >= _LARGEST_RANK or not path.is_file():
            continue
        if path.suffix in (".log", ".out", ".err", ".pt", ".ckpt") or not plain_data.looks_like_data(path):
            continue
        rank = int(found[1])
        if rank in dumps and path.suffix == ".json" != dumps[rank][0].suffix:
            continue
        try:
            dump = plain_data.load(path)
        except RanktraceError as error:
            unreadable.append(str(error))
            continue
        if not isinstance(dump, dict) or "version" not in dump or not {"entries", "pg_config"} & dump.keys():
            continue
        if not re.fullmatch(r"[12]\.\d+", str(dump["version"])[:20] if isinstance(dump["version"], str) else ""):
            raise RanktraceError(f"{path} has a Flight Recorder format newer than this ranktrace reads")
        if rank in dumps:
            raise RanktraceError(
                f"{dumps[rank][0]} and {path.name} are both rank {rank}: keep one job's dumps in a folder"
            )
        dumps[rank] = path, {"entries": [], **dump}
    return dumps, unreadable


def _configured_groups(dump: Dump) -> dict[str, tuple[int, ...]]:
    groups = {}
    for name, config in dump.get("pg_config", {}).items():
        ranks = config["ranks"]
        ranks = integers(json.loads(ranks) if isinstance(ranks, str) else ranks)
        if ranks and max(ranks) < _LARGEST_RANK:
            groups[str(name)] = ranks
    return groups


def _group_name(entry: dict[str, Any]) -> str:
    return typed(entry["process_group"][0], str) if "process_group" in entry else str(typed(entry["pg_id"], int))


class _TraceBuilder:
    def __init__(self, rank: int, world: int, members: dict[str, tuple[int, ...]]) -> None:
        self._trace, self._members = Trace(Process(rank, world), limits=[LIMIT]), members
        self._groups: dict[str, Communicator] = {}
        self._signatures: dict[Signature, int] = {}
        self._sites: dict[Site, int] = {}
        self._open_messages: Counter[tuple] = Counter()

    def build(self, dump: Dump, classify: ClassifyStack) -> Trace:
        entries = dump["entries"]
        # Ops launched together are listed one by one, and then as one entry, which alone has their state.
        batches = {_launch_of(entry): entry for entry in entries if entry["profiling_name"].endswith(":coalesced")}
        rows: dict[Any, dict[str, int]] = {}
        for number, entry in enumerate(entries):
            batch = batches.get(_launch_of(entry))
            if batch is not entry:
                identity, row = self._row(entry, batch, dump)
                rows.setdefault(identity or number, row)
        trace = self._trace
        trace.calls = np.zeros(len(rows), CALL_DTYPE)
        trace.calls["epoch"] = -1
        for name in ("state", "start", "end", "elements", "position", "site", "signature"):
            trace.calls[name] = [row[name] for row in rows.values()]
        trace.signatures, trace.sites = (
            list(self._signatures),
            [replace(site, stack_purpose=classify(site.stack)) for site in self._sites],
        )
        trace.dropped_calls = typed(entries[0].get("record_id", 0), int) if entries else 0
        if trace.dropped_calls:
            trace.limits.append("the dumps' rings had wrapped, so older collectives are not in them")
        return trace

    def _row(self, entry: dict[str, Any], batch: dict[str, Any] | None, dump: Dump) -> tuple[Any, dict[str, int]]:
        backend, _, name = entry["profiling_name"].partition(":")
        group_name = _group_name(entry)
        if group_name not in self._groups:
            self._groups[group_name] = Communicator(group_name, self._members[group_name], backend)
        group, done = self._groups[group_name], _is_done(batch or entry, backend, dump)
        op = next((op for op in _OPS if op.replace("_", "") in name.lower().replace("_", "")), name.partition(" ")[0])
        # What must be equal on all ranks is the whole of a gather's output, and of a reduction's input.
        side = "output" if op in ("all_gather", "recv") else "input"
        sized = op not in ("barrier", "gather", "scatter", "all_to_all")
        shapes = tuple(map(integers, entry[f"{side}_sizes"][:64])) if sized else ()
        dtype = typed((entry.get(f"{side}_dtypes") or [""])[0], str) if sized else ""
        position, peer = _sequence_number(entry), None
        if op in POINT_TO_POINT:
            peer = group.ranks[int(re.findall(r"\d+", name)[1])] if " " in name else None
            # The ring has forgotten how many went before, so only the open ones are counted.
            self._open_messages[group_name, op, peer] += not done
            position = self._open_messages[group_name, op, peer]
        queued = backend != "gloo" and not (batch and op in POINT_TO_POINT)
        signature = Signature(op, group, _DTYPES.get(dtype, dtype.lower()), shapes, peer=peer, on_device=queued)
        start = typed(entry.get("time_created_ns", 0), int)
        row = {
            "state": State.DONE if done else State.OUTSTANDING,
            "start": start,
            "end": max(typed(entry.get("time_discovered_completed_ns") or 0, int), start) if done else 0,
            "elements": sum(math.prod(shape[:32]) for shape in shapes),
            "position": position,
            "site": self._sites.setdefault(_site(entry), len(self._sites)),
            "signature": self._signatures.setdefault(signature, len(self._signatures)),
        }
        return None if op in POINT_TO_POINT else (group_name, position), row


def _sequence_number(entry: dict[str, Any]) -> int:
    return typed(entry.get("collective_seq_id", entry.get("seq_id")), int)


def _launch_of(entry: dict[str, Any]) -> tuple:
    return _group_name(entry), _sequence_number(entry), typed(entry.get("p2p_seq_id", 0), int)


def _is_done(entry: dict[str, Any], backend: str, dump: Dump) -> bool:
    if backend == "gloo":  # Its state is always "scheduled".
        return bool(entry["retired"])
    status = dump.get("pg_status", {}).get(str(typed(entry.get("pg_id", -1), int)), {})
    counted = not entry.get("is_p2p") and _sequence_number(entry) <= int(status.get("last_completed_collective", -1))
    # The status counts sends and receives too, so it is believed only of what the watchdog has also let go.
    return entry["state"] == "completed" or (counted and bool(entry.get("retired")))


def _site(entry: dict[str, Any]) -> Site:
    frames = [(typed(each["filename"], str), each["line"], each["name"]) for each in entry.get("frames", ())[:200]]
    return Site(
        tuple(
            Frame(file, typed(line, int), typed(function, str), "", file.endswith(".py") and ownership.is_users(file))
            for file, line, function in reversed(frames)
        )
    )


def _close_unretired(attempt: Attempt) -> None:
    """Gloo's thread wakes the caller before it retires an op, so a dump can show one open that the rank is past."""
    for trace in attempt.traces.values():
        for index in np.flatnonzero(trace.calls["state"] == State.OUTSTANDING).tolist():
            own = trace.collective(index)
            if own.communicator.backend != "gloo" or own.op in POINT_TO_POINT:
                continue
            members, paired = attempt.members(own.communicator), attempt.matches.paired(own.communicator, own.position)
            begun = all(
                attempt.matches.last_position(other.rank, own.communicator) >= own.position for other in members
            )
            stream = attempt.matches.sequences(trace.rank)[own.communicator]
            went_on = State.DONE in trace.calls["state"][stream[stream > index]]
            if begun and _are_alike(paired) and (went_on or len(members) == len(own.communicator.ranks)):
                trace.calls["state"][index], trace.calls["end"][index] = State.DONE, own.start
                if not went_on and IN_FLIGHT not in trace.limits:
                    trace.limits.append(IN_FLIGHT)


def _are_alike(collectives: list[Collective]) -> bool:
    return len({(each.op, each.signature.dtype, each.elements) for each in collectives}) == 1


def _reopen_timed_out(attempt: Attempt) -> None:
    """Gloo retires an op that timed out. One that a peer never matched cannot have finished, so it is reopened."""
    for trace in attempt.traces.values():
        if not len(trace.calls):
            continue
        for group, stream in attempt.matches.sequences(trace.rank).items():
            if group.backend != "gloo":
                continue
            # DDP's buckets time out together, so the op in question need not be the last.
            frontier = min(attempt.matches.last_position(other.rank, group) for other in attempt.members(group))
            for position in (frontier, frontier + 1):
                own = attempt.matches.at(trace.rank, group, position)
                if own is None or own.state != State.DONE or not _ends_the_trace(trace, own.index, stream):
                    continue
                peers = attempt.matches.paired(group, position)
                alone = position > frontier and own.op not in ("broadcast", "scatter", "reduce", "gather")
                if alone or not _are_alike(peers):
                    trace.calls["state"][own.index], trace.calls["end"][own.index] = State.WAITING, 0


def _ends_the_trace(trace: Trace, index: int, stream: np.ndarray) -> bool:
    """Whether nothing follows a collective but others from the same line. Otherwise this dump is just the later one."""
    rest = trace.calls[index:]
    same_burst = trace.sites[rest["site"][0]].purpose.kind == "gradients" and (rest["site"] == rest["site"][0]).all()
    return bool(index == stream[-1] == len(trace.calls) - 1 or same_burst)
