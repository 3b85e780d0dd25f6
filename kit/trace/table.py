"""Parses a trace's table, and the other JSON that ranks write. Every field is checked, since files get damaged."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeVar

from .model import Failure, Frame, Group, Key, Moment, Signature, Site, Stack

T = TypeVar("T")
# What a damaged entry can raise on its way into the model.
DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)
_LARGEST_WORLD = 1 << 20


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind or (isinstance(value, int) and abs(value) >= 1 << 63):
        raise TypeError(f"{value!r:.40} is not a {kind.__name__}")
    return value


def optional(value: Any, kind: type[T]) -> T | None:
    return None if value is None else typed(value, kind)


def integers(values: Any) -> tuple[int, ...]:
    if not set(map(type, typed(values, list))) <= {int}:
        raise TypeError("expected whole numbers")
    return tuple(values)


def parse_frame(row: Any) -> Frame:
    file, line, function, source, user, loops, branches = row
    texts = typed(function, str), typed(source, str)
    return Frame(typed(file, str), typed(line, int), *texts, typed(user, bool), integers(loops), integers(branches))


def parse_stack(rows: Any) -> Stack:
    return tuple(map(parse_frame, rows))


def parse_failure(entry: dict[str, Any]) -> Failure:
    return Failure(
        typed(entry["kind"], str),
        typed(entry["message"], str),
        parse_stack(entry["stack"]),
        typed(entry["time"], int),
        bool(entry.get("from_peer")),
        bool(entry.get("fatal")),
        optional(entry.get("rank"), int),
        ", ".join(filter(None, (typed(entry.get("hook", ""), str), str(Moment(*integers(entry.get("moment", []))))))),
        bool(entry.get("exits")),
    )


class Table:
    """One trace's table, read a little further each time the file grows.

    `pool` makes equal entries of different ranks one object, which keeps a thousand ranks cheap.
    """

    def __init__(self, path: Path, pool: dict[Any, Any]) -> None:
        self._path, self._pool, self._offset = path, pool, 0
        self.damage = ""
        self.process: dict[str, Any] = {}
        self.frames: list[Frame] = []
        self.groups: list[Group] = []
        self.signatures: list[Signature] = []
        self.sites: list[Site] = []
        self.keys: list[Key] = []
        self.creations: list[tuple[Group, Site]] = []
        self.destructions: list[tuple[Group | None, Site, int]] = []
        self.monitors: list[tuple[str, str]] = []
        self.limits: list[str] = []
        self.failures: list[Failure] = []

    def catch_up(self) -> None:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if self.damage or not line.endswith(b"\n"):  # Half a line is still being written, or was cut off.
                    return
                try:
                    if line not in self._pool:
                        self._pool[line] = json.loads(line)
                    entry = self._pool[line]
                    # An entry of a kind that this version does not know is an addition that it can do without.
                    getattr(self, f"_add_{entry['is']}", bool)(entry)
                except DAMAGE:
                    self.damage = f"its table is damaged at byte {self._offset}"
                self._offset += len(line)

    def _shared(self, value: T) -> T:
        return self._pool.setdefault((type(value), value), value)

    def _frame(self, number: Any) -> Frame | None:
        return None if number is None else self.frames[number]

    def _add_process(self, entry: dict[str, Any]) -> None:
        for name in ("format", "rank", "world", "pid", "started"):
            typed(entry[name], int)
        for name in ("host", "launch"):
            typed(entry[name], str)
        if not 0 <= entry["rank"] < entry["world"] <= _LARGEST_WORLD:
            raise ValueError("no such rank")
        self._add_facts(entry)

    def _add_facts(self, entry: dict[str, Any]) -> None:
        self.process |= {name: value for name, value in entry.items() if name != "is"}

    def _add_frame(self, entry: dict[str, Any]) -> None:
        self.frames.append(self._shared(parse_frame(entry["row"])))

    def _add_group(self, entry: dict[str, Any]) -> None:
        if id(entry) not in self._pool:  # The pool keeps the entry alive, so its id is stable.
            timeout = None if entry["timeout"] is None else float(entry["timeout"])
            names = typed(entry["name"], str), integers(entry["ranks"]), typed(entry["backend"], str)
            self._pool[id(entry)] = Group(*names, timeout)
        self.groups.append(self._pool[id(entry)])

    def _add_signature(self, entry: dict[str, Any]) -> None:
        signature = Signature(
            op=typed(entry["op"], str),
            group=self.groups[entry["group"]],
            dtype=typed(entry.get("dtype", ""), str),
            shapes=tuple(map(integers, entry.get("shapes", []))),
            reduce=typed(entry.get("reduce", ""), str),
            root=optional(entry.get("root"), int),
            peer=optional(entry.get("peer"), int),
            tag=typed(entry.get("tag", 0), int),
            sends=integers(entry.get("sends", [])),
            receives=integers(entry.get("receives", [])),
            on_device=bool(entry.get("on_device")),
        )
        self.signatures.append(signature)

    def _add_site(self, entry: dict[str, Any]) -> None:
        names = ("hook", "key", "level", "metric", "attribute", "callback", "meeting")
        site = Site(
            stack=tuple(self.frames[number] for number in entry.get("stack", ())),
            logged_at=self._frame(entry.get("logged_at")),
            handling=parse_failure(entry["handling"]) if "handling" in entry else None,
            **{name: typed(entry.get(name, ""), str) for name in names},
        )
        self.sites.append(self._shared(site))

    def _add_key(self, entry: dict[str, Any]) -> None:
        key = Key(
            name=typed(entry["name"], str),
            hook=typed(entry["hook"], str),
            loader=optional(entry["loader"], int),
            on_step=bool(entry.get("on_step")),
            on_epoch=bool(entry.get("on_epoch")),
            reduce=typed(entry.get("reduce", "mean"), str),
            synced=bool(entry.get("synced")),
            ranks=integers(entry["ranks"]) if "ranks" in entry else None,
            dtype=typed(entry.get("dtype", ""), str),
            metric=typed(entry.get("metric", ""), str),
            line=self._frame(entry["line"]),
        )
        self.keys.append(key)

    def _add_creation(self, entry: dict[str, Any]) -> None:
        self.creations.append((self.groups[entry["group"]], self.sites[entry["site"]]))

    def _add_destroyed(self, entry: dict[str, Any]) -> None:
        group = None if entry["group"] is None else self.groups[entry["group"]]
        self.destructions.append((group, self.sites[entry["site"]], typed(entry["time"], int)))

    def _add_monitor(self, entry: dict[str, Any]) -> None:
        self.monitors.append((typed(entry["key"], str), typed(entry["by"], str)))

    def _add_limit(self, entry: dict[str, Any]) -> None:
        self.limits.append(typed(entry["text"], str))

    def _add_failure(self, entry: dict[str, Any]) -> None:
        self.failures.append(parse_failure(entry))
