"""Reads the loops and branches around a line of the user's, which tell a diagnosis how a rank can get there."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator

from ..format.frames import Branch

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.ExceptHandler, ast.Match)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IFS = (ast.If, ast.IfExp)
_MOST_BRANCHES, _LONGEST_TEXT = 8, 160


@functools.lru_cache(maxsize=4)
def _tree(file: str) -> ast.AST:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.parse("")


@functools.lru_cache(maxsize=4096)
def around(file: str, line: int) -> tuple[tuple[int, ...], tuple[int, ...], tuple[Branch, ...], tuple[Branch, ...]]:
    """Within its function: the `loops`, `branches`, `guards` and `stops` of the line's Frame."""
    path = _path_to(file, line)
    loops = [node for node in path if isinstance(node, _LOOPS)]
    exits = list(_exits(path[0], path, False))
    skips = [each for each in exits if each.lineno < line]
    branches = [getattr(node, "lineno", 0) for node in (*path, *skips) if isinstance(node, _BRANCHES) or node in skips]
    # An `if` does not guard its own test.
    ifs = [
        node for node in path if isinstance(node, _IFS) and (isinstance(node, ast.IfExp) or not _holds(node.test, line))
    ]
    guards = [_guard(file, node, bool(node.orelse) and _has_call(node.orelse)) for node in ifs]
    guards += [_guard(file, node, False) for each in skips for node in _ifs_above(file, each) if node not in path]
    stops = [stop for loop in loops for stop in _stops(file, loop, exits)]
    return (
        tuple(loop.lineno for loop in loops),
        tuple(branches),
        tuple(dict.fromkeys(guards))[:_MOST_BRANCHES],
        tuple(stops[:_MOST_BRANCHES]),
    )


def _path_to(file: str, line: int) -> list[ast.AST]:
    """The nodes that hold a line, from its function inward."""
    path = [_tree(file)]
    while inner := next((each for each in _children(path[-1]) if _holds(each, line)), None):
        path = [inner] if isinstance(inner, _FUNCTIONS) else [*path, inner]
    return path


def _ifs_above(file: str, leave: ast.stmt) -> list[ast.If]:
    return [node for node in _path_to(file, leave.lineno) if isinstance(node, ast.If)]


def _has_call(block: ast.expr | list[ast.stmt]) -> bool:
    parts: list[ast.AST] = [*block] if isinstance(block, list) else [block]
    return any(isinstance(node, ast.Call) for part in parts for node in ast.walk(part))


def _source(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()[:_LONGEST_TEXT]


def _guard(file: str, node: ast.If | ast.IfExp, has_else: bool) -> Branch:
    return Branch(node.lineno, _source(file, node.lineno), ast.unparse(node.test)[:_LONGEST_TEXT], has_else)


def _stops(file: str, loop: ast.For | ast.AsyncFor | ast.While, exits: list[ast.stmt]) -> Iterator[Branch]:
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        yield Branch(loop.lineno, _source(file, loop.lineno), ast.unparse(loop.test)[:_LONGEST_TEXT], loop=loop.lineno)
    for leave in exits:
        loops = [node for node in _path_to(file, leave.lineno) if isinstance(node, _LOOPS)]
        if loop in (loops if isinstance(leave, ast.Return) else loops[-1:]) and not isinstance(leave, ast.Continue):
            tests = [ast.unparse(node.test) for node in _ifs_above(file, leave) if node.lineno > loop.lineno]
            condition = " and ".join(tests)[:_LONGEST_TEXT]
            yield Branch(leave.lineno, _source(file, leave.lineno), condition, loop=loop.lineno)


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", 0) or 0)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if hasattr(child, "lineno") else _children(child)


def _exits(node: ast.AST, path: list[ast.AST], leaves_path: bool) -> Iterator[ast.stmt]:
    """Each return, and each break or continue of a loop on `path`."""
    for child in _children(node):
        if isinstance(child, ast.Return) or (leaves_path and isinstance(child, ast.Break | ast.Continue)):
            yield child
        elif isinstance(child, ast.stmt | ast.ExceptHandler) and not isinstance(child, _FUNCTIONS):
            yield from _exits(child, path, child in path if isinstance(child, _LOOPS) else leaves_path)
