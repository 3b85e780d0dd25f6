"""A kind is named only by its declaration and its rules, and code asks a finding's facts, never its wording."""

import ast
import dataclasses
from pathlib import Path

import pytest

import kit
from kit.diagnose.kept import saved_finding
from kit.diagnose.rules.registry import all_rules
from kit.verdict.kinds import CRASH, KINDS, Live
from kit.verdict.verdict import Facts, Finding, Place, Verdict

PACKAGE = Path(kit.__file__).parent
# The ranks' code has no findings, and the scenarios are named after the faults that they have.
OUTSIDE = ("probe", "backend", "scenarios", "lab/experiment.py")
SOURCES = {
    name: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if not (name := path.relative_to(PACKAGE).as_posix()).startswith(OUTSIDE)
}
WORDING = {"headline", "help", "note", "doing", "summary"}


def is_wording(node):
    return isinstance(node, ast.Attribute) and node.attr in WORDING


def reads_wording(node):
    match node:
        case ast.Compare():
            return any(map(is_wording, [node.left, *node.comparators]))
        case ast.Attribute(attr="headline", ctx=ast.Store()):
            return True
        case ast.Attribute() | ast.Subscript():
            return is_wording(node.value)
        case ast.DictComp():
            return is_wording(node.key)
        case ast.Call(func=ast.Attribute(attr="search" | "match" | "fullmatch" | "sub" | "findall" | "split")):
            return any(map(is_wording, node.args))
    return False


@pytest.mark.parametrize(
    "code",
    [
        "'Plateau' in finding.headline",
        "finding.headline.replace('a', 'b')",
        "finding.headline = 'other'",
        "re.sub('a', 'b', finding.help)",
        "{hint.headline: hint for hint in hints}",
        "place.note != 'here'",
    ],
)
def test_reading_of_wording_is_noticed(code):
    assert any(map(reads_wording, ast.walk(ast.parse(code))))


def test_no_code_reads_or_rewrites_wording():
    found = [
        f"{name}:{node.lineno}" for name, tree in SOURCES.items() for node in ast.walk(tree) if reads_wording(node)
    ]

    assert found == []


def test_only_its_declaration_spells_a_kind():
    also_other_things = {"deadlock", "timeout", "interrupted", "traced"}  # outcomes, an option and a folder
    found = [
        f"{name}:{node.lineno}"
        for name, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in KINDS.keys() - also_other_things
    ]

    assert [place for place in found if not place.startswith("verdict/kinds.py")] == []


def test_a_kind_supersedes_only_kinds_whose_rules_run_later():
    ruled = {rule.kind.name for rule in all_rules()}
    for number, kind in enumerate(KINDS.values()):
        assert set(kind.supersedes) <= ruled.intersection(list(KINDS)[number + 1 :])


def test_every_hint_and_every_kind_that_is_checked_live_has_a_rule():
    needed = {kind.name for kind in KINDS.values() if kind.severity == "hint" or kind.live is not Live.NEVER}

    assert needed - {rule.kind.name for rule in all_rules()} == {"crossed_collective"}  # crossed_keys's rule finds it


def test_facts_are_saved_with_a_finding_but_not_in_the_verdicts_json():
    finding = Finding.of(CRASH, "a headline", places=[Place([0], "train.py", 1, "")], facts=Facts("KeyError", "'x'", 1))

    assert saved_finding(dataclasses.asdict(finding)) == finding
    (public,) = Verdict("crashed", [finding]).to_dict()["findings"]
    assert "facts" not in public
    assert list(public["places"][0]) == ["ranks", "file", "line", "note", "source"]
    assert saved_finding(public) == dataclasses.replace(finding, facts=Facts())
