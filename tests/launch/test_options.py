"""One table gives the command, the magic, the notebook and `kit.run` their options."""

import ast
import inspect
import re
from pathlib import Path

import nbformat
import pytest

import kit
from kit import cli
from kit.lab.parameters import PASSED_ON
from kit.launch.options import OPTIONS, Options
from kit.notebook import magic

ROOT = Path(kit.__file__).parents[1]
EVERY_FLAG = "--fix --ranks 2 --device cpu --python /bin/sh --patience 1.5 --timeout 1234567 --no-stop"


@pytest.mark.parametrize("line", ["", EVERY_FLAG])
def test_the_command_and_the_magic_read_a_line_alike_and_the_run_repeats_it(line):
    from_command = cli.run.make_context("run", [*line.split(), "--out", "here", __file__]).params
    del from_command["target"], from_command["is_command"]

    options = Options.checked(script=__file__, **from_command)

    assert options == Options.checked(script=__file__, **magic._parse(f"{line} --out here"))
    assert (options.fix, options.stop) == (bool(line), not line)
    assert options.reproduction() == ["ranktrace", "run", *line.split(), __file__]


def test_kit_run_has_its_documented_keywords_and_no_other():
    documented = re.search(r"`kit\.run\((.*?)\)`", (ROOT / "docs/api.md").read_text())[1]

    assert list(inspect.signature(kit.run).parameters) == documented.replace("*, ", "").split(", ")
    with pytest.raises(TypeError, match="exact_out"):
        kit.run(__file__, exact_out=True)


def test_the_notebook_has_the_tables_defaults():
    cells = nbformat.read(ROOT / "notebooks/investigate.ipynb", 4).cells
    first = next(cell.source for cell in cells if cell.cell_type == "code")
    defaults = {line.target.id: ast.literal_eval(line.value) for line in ast.parse(first).body}

    assert {name: defaults[name] for name in PASSED_ON} == {name: OPTIONS[name].default for name in PASSED_ON}
