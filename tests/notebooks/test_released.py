"""Users have copies of the released notebooks. released_cells.json holds their code, and is never edited."""

import ast
import importlib
import inspect
import json
from operator import attrgetter
from pathlib import Path

import nbformat

from tests.notebooks.support import NOTEBOOKS

RELEASED = json.loads(Path(__file__).with_name("released_cells.json").read_text())
PARAMETERS = {
    "kit.lab.cost": {"VARIANTS": None, "measure": "settings", "panel": "settings"},
    "kit.lab.evidence": {"call_path": "run rank", "logging_collectives": "run", "step_side_by_side": "runs step"},
    "kit.lab.experiment": {
        "Experiment": "name settings",
        "Experiment.source": "self methods",
        "Experiment.run": "self name fix ranks options",
        "Experiment.check": "self run",
        "Experiment.panel": "self",
    },
    "kit.lab.investigation": {
        "audit": "run",
        "gate": "run report",
        "rerun_with_fix": "run settings",
        "trace_or_load": "settings",
        "write_findings": "run fixed out",
    },
    "kit.lab.parameters": {"check_demo": "given", "check_investigation": "variables"},
    "kit.lab.summary": {"Fixed": "run check note", "provenance": "run"},
}


def test_every_name_that_they_import_has_its_released_parameters():
    nodes = [node for cells in RELEASED.values() for cell in cells for node in ast.walk(ast.parse(cell))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("kit")]
    assert {(node.module, alias.name) for node in imports for alias in node.names} == {
        (module, name.partition(".")[0]) for module, names in PARAMETERS.items() for name in names
    }
    for module, names in PARAMETERS.items():
        for name, parameters in names.items():
            found = attrgetter(name)(importlib.import_module(module))
            assert parameters is None or list(inspect.signature(found).parameters) == parameters.split(), name


def test_every_released_copy_runs(family):
    """test_demo.py and test_papermill.py run today's notebooks. A copy is run here once its code differs from those."""
    failures = {}
    for name, released in RELEASED.items():
        notebook = nbformat.read(NOTEBOOKS / name, 4)
        if [cell.source for cell in notebook.cells if cell.cell_type == "code"] != released:
            notebook.cells = list(map(nbformat.v4.new_code_cell, released))
            nbformat.write(notebook, family.folder / name)
            if (result := family.papermill(family.folder / name)).returncode:
                failures[name] = result.stdout

    assert failures == {}
