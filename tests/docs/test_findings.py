"""docs/findings.md has an example of every kind of finding, and each does what the page says."""

import ast
import re
from pathlib import Path

import pytest

import kit.diagnose
from tests.docs.examples import PAGE, read_examples, steady

EXAMPLES = read_examples()


def kinds_in_the_code():
    """Every string that the diagnosis assigns to `kind`, or passes to a parameter of that name."""
    files = Path(kit.diagnose.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    parameters = {
        node.name: [each.arg for each in node.args.args] for node in nodes if isinstance(node, ast.FunctionDef)
    }
    parameters["Finding"] = list(kit.Finding.__dataclass_fields__)
    values = []
    for node in nodes:
        match node:
            case ast.keyword(arg="kind") | ast.Assign(targets=[ast.Name(id="kind")]):
                values.append(node.value)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                given = dict(zip(parameters.get(name, ()), node.args, strict=False))
                values.append(given.get("kind"))
    return {kind for value in values for kind in strings_of(value)}


def strings_of(expression):
    match expression:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.IfExp():
            return strings_of(expression.body) + strings_of(expression.orelse)
    return []


def test_every_kind_has_an_example():
    assert sorted(example.kind for example in EXAMPLES) == sorted(kinds_in_the_code())


def index():
    """The severity that the table at the top of the page gives each kind."""
    return dict(re.findall(r"^\| \[`(\w+)`\]\(#\1\) \| (\w+) \|", PAGE.read_text(), re.MULTILINE))


def test_the_index_lists_the_examples_in_their_order():
    assert list(index()) == [example.kind for example in EXAMPLES]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.kind)
def test_the_example_gives_the_output_shown_until_it_is_mended(example, tmp_path):
    failing = example.run_failing(tmp_path)
    said = [(each.kind, each.severity) for each in failing.findings + failing.hints]
    assert said[:1] == [(example.kind, index()[example.kind])], failing
    assert steady(failing) == steady(example.output), (
        f"if the new output is right: python -m tests.docs.refresh {example.kind}"
    )

    mended = example.run_mended(tmp_path)
    assert (mended.outcome, mended.findings, mended.hints) == ("completed", [], []), mended
