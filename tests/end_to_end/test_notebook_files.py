"""The notebooks as they are committed."""

import ast
import sys

import nbformat
import papermill
import pytest
from click.testing import CliRunner
from papermill.cli import papermill as papermill_command

from tests.support.families import NOTEBOOKS, ROOT

each_notebook = pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


@each_notebook
def test_it_is_valid_and_has_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not {"widgets", "papermill"} & set(notebook.metadata)
    assert all(cell.outputs == [] and cell.execution_count is None for cell in code_cells(path))


@each_notebook
def test_the_parameters_are_checked_in_the_next_cell(path):
    first, second, *_ = code_cells(path)
    assert first.metadata.tags == ["parameters"]
    assert "settings = check_" in second.source
    if "globals()" not in second.source:
        assert all(f"{name}={name}" in second.source for name in papermill.inspect_notebook(path))


@each_notebook
def test_help_lists_every_parameter(path):
    lines = code_cells(path)[0].source.splitlines()

    shown = CliRunner().invoke(papermill_command, ["--help-notebook", str(path)]).output

    for line in lines:
        assert f"  {line.partition(':')[0]}: " in shown
        assert line.split("  # ")[1] in shown


def test_every_name_that_investigate_imports_or_uses_is_documented():
    nodes = [node for cell in code_cells(NOTEBOOKS / "investigate.ipynb") for node in ast.walk(ast.parse(cell.source))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("kit")]
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    used = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))
    names |= {name for name in used if name.startswith(("kit.", "run."))}

    documented = (ROOT / "docs/api.md").read_text()

    assert "kit.compare" in names
    assert {name for name in names if f"`{name}" not in documented} == set()


def test_the_notebook_process_never_imports_torch(family):
    imports = {line for path in NOTEBOOKS.glob("*.ipynb") for line in code_cells(path)[1].source.splitlines()}
    program = [line for line in imports if line.startswith(("import ", "from "))]

    result = family.run(sys.executable, "-c", "\n".join([*program, "import sys", "print('torch' in sys.modules)"]))

    assert result.stdout == "False\n"
