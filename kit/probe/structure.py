"""Reads the loops and branches around a line of the user's, which tell a diagnosis how a rank can get there."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.ExceptHandler, ast.Match)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@functools.lru_cache(maxsize=4)
def _tree(file: str) -> ast.AST:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.parse("")


@functools.lru_cache(maxsize=4096)
def around(file: str, line: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Within its function: the first lines of the loops around `line`, and the lines that can make a rank miss it."""
    path = [_tree(file)]
    while inner := next((each for each in _children(path[-1]) if _holds(each, line)), None):
        path = [inner] if isinstance(inner, _FUNCTIONS) else [*path, inner]
    loops = [node.lineno for node in path if isinstance(node, _LOOPS)]
    branches = [getattr(node, "lineno", 0) for node in path if isinstance(node, _BRANCHES)]
    return tuple(loops), (*branches, *(each for each in _exits(path[0], path, False) if each < line))


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", 0) or 0)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if hasattr(child, "lineno") else _children(child)


def _exits(node: ast.AST, path: list[ast.AST], leaves_path: bool) -> Iterator[int]:
    """Each return, and each break or continue of a loop on `path`."""
    for child in _children(node):
        if isinstance(child, ast.Return) or (leaves_path and isinstance(child, ast.Break | ast.Continue)):
            yield child.lineno
        elif isinstance(child, ast.stmt | ast.ExceptHandler) and not isinstance(child, _FUNCTIONS):
            yield from _exits(child, path, child in path if isinstance(child, _LOOPS) else leaves_path)
