from xml.etree import ElementTree

import mistune
import numpy as np

from kit.verdict.verdict import Place, Verdict
from kit.view import display
from kit.view.display import Table
from tests.view.builder import SCRIPT, epoch_end_hang


def test_an_empty_table_and_an_empty_verdict_display():
    assert repr(Table([], [])) == ""
    assert "<table" in Table([], [])._repr_html_()
    assert "unknown" in display.verdict_html(Verdict("unknown"))
    assert display.verdict_markdown(Verdict("unknown")) == "### ranktrace verdict: unknown\n"


def test_a_table_aligns_numbers_and_escapes_text():
    table = Table(["key", "value"], [["<b>", 1 / 3], ["rows", np.int64(12345)], ["short"]], caption="/home/ada/x")

    assert repr(table).splitlines() == ["~/x", "key       value", "<b>    0.333333", "rows     12,345", "short"]
    assert "<td>&lt;b&gt;</td>" in table._repr_html_()


def test_every_place_of_a_finding_is_shown_once():
    run = epoch_end_hang()
    run.verdict.findings[0].places.append(Place([0], SCRIPT, 77, "on no side", "bar = Bar()"))

    for text in (display.run_html(run), display.finding_html(run.verdict.findings[0]), run.verdict.to_markdown()):
        assert [text.count(f"train.py:{line}") for line in (21, 26, 77)] == [1, 1, 1]
        assert "rerun with --fix" in text


def test_a_run_that_completed_with_a_wrong_value_does_not_look_healthy():
    verdict = epoch_end_hang().verdict
    verdict.outcome = "completed"

    assert 'rt-bad">completed, with errors' in display.verdict_html(verdict)


def test_markdown_keeps_a_key_as_text():
    verdict = epoch_end_hang(key="*a*", source="x\n````\n<img src=x> /home/ada/data").verdict

    rendered = ElementTree.fromstring(f"<r>{mistune.html(verdict.to_markdown())}</r>")

    assert {each.tag for each in rendered.iter()} == {"r", "h3", "p", "strong", "pre", "code"}
    assert "'*a*'" in rendered.find("pre/code").text
    assert "<img src=x> ~/data" in rendered.find("pre/code").text
