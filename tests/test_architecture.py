"""The imports are those that docs/architecture.md describes."""

import ast
import sys
from pathlib import Path

import pytest

import kit

PACKAGE = Path(kit.__file__).parent
TRAINING = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"}
MAY_IMPORT = {
    "trace": set(),
    "probe": {"trace"},
    "backend": set(),
    "scenarios": set(),
    "diagnose": {"trace", "view"},
    "launch": {"trace", "diagnose", "probe"},
    "view": {"trace", "diagnose", "api", "launch"},
    "lab": {"trace", "diagnose", "api", "launch", "view", "scenarios"},
}


def imports(part):
    """The parts of kit, and the outside packages, that a part imports."""
    inside, outside = set(), set()
    for path in (PACKAGE / part).rglob("*.py"):
        depth = len(path.relative_to(PACKAGE).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                outside |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                outside.add(node.module.partition(".")[0])
            elif isinstance(node, ast.ImportFrom) and node.level == depth:
                inside |= {node.module.partition(".")[0]} if node.module else {alias.name for alias in node.names}
    return inside - {part, "errors"}, outside - sys.stdlib_module_names


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_it_may(part):
    inside, outside = imports(part)

    assert inside <= MAY_IMPORT[part]
    if part in ("probe", "backend"):
        assert outside <= TRAINING
    elif part == "scenarios":
        assert "kit" not in outside
    else:
        assert not outside & TRAINING
