"""Loads a pickle or JSON file from anywhere as plain data. It can run no code, and has limits on size and nesting."""

from __future__ import annotations

import json
import pickle
import pickletools
from pathlib import Path
from typing import Any

from ..errors import RanktraceError

MAX_BYTES = 64 << 20
MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"

_SCALARS = {
    *("NONE", "NEWTRUE", "NEWFALSE", "INT", "BININT", "BININT1", "BININT2", "LONG1", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
}
# How many items each opcode takes off the stack, None being all back to the mark.
_BUILDS = {"EMPTY_LIST": 0, "EMPTY_DICT": 0, "EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_FILLS = {"APPEND": 1, "APPENDS": None, "SETITEM": 2, "SETITEMS": None}


class _RefusedError(Exception):
    pass


def looks_like_data(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(64)
    return start.startswith(b"\x80") or start.decode(json.detect_encoding(start), "replace").lstrip().startswith(
        ("{", "[")
    )


def load(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise RanktraceError(f"{path} is refused: it is larger than {MAX_BYTES >> 20} MiB")
    content = path.read_bytes()
    try:
        if content.startswith(b"\x80"):
            _vet_pickle(content)
            data = pickle.loads(content)
        else:
            data = json.loads(content)
        _check_depth(data)
    except RecursionError:
        raise RanktraceError(f"{path} is refused: {_TOO_DEEP}") from None
    except _RefusedError as error:
        raise RanktraceError(f"{path} is refused: {error}") from None
    except (
        ValueError,
        IndexError,
        KeyError,
        TypeError,
        AttributeError,
        EOFError,
        OverflowError,
        pickle.UnpicklingError,
    ):
        raise RanktraceError(f"{path} is cut off or damaged") from None
    return data


def _vet_pickle(content: bytes) -> None:
    """Walk the opcodes, keeping only each item's depth: unpickling can be made to exhaust the stack or memory."""
    depths: list[int] = []
    marks: list[int] = []
    memo: dict[Any, int] = {}
    for opcode, argument, _ in pickletools.genops(content):
        name = opcode.name
        if name in _SCALARS:
            depths.append(0)
        elif name in ("BINGET", "LONG_BINGET"):
            depths.append(memo[argument])
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            if (argument or 0) > len(content):
                raise ValueError("memo index out of range")
            memo[len(memo) if argument is None else argument] = depths[-1]
        elif name == "MARK":
            marks.append(len(depths))
            if len(marks) > MAX_DEPTH:
                raise _RefusedError(_TOO_DEEP)
        elif name in _BUILDS or name in _FILLS:
            count = _BUILDS[name] if name in _BUILDS else _FILLS[name]
            start = marks.pop() if count is None else len(depths) - count
            items, depths[start:] = depths[start:], [1] * (name in _BUILDS)
            if name.startswith("SETITEM") and any(items[::2]):
                raise _RefusedError("it uses a container as a key")
            depths[-1] = max(depths[-1], 1 + max(items, default=0))
            if depths[-1] > MAX_DEPTH:
                raise _RefusedError(_TOO_DEEP)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise _RefusedError(f"it holds more than plain data (pickle opcode {name})")


def _check_depth(data: Any) -> None:
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(each): each for each in level if isinstance(each, dict | list | tuple)}
        if not containers:
            return
        level = [item for each in containers.values() for item in (each.values() if isinstance(each, dict) else each)]
    raise _RefusedError(_TOO_DEEP)
