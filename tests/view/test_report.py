import base64
import math
import re
import zlib
from dataclasses import replace

import pytest

import kit
from kit.errors import RanktraceError
from kit.model.recording import Recording
from kit.verdict.verdict import Verdict
from kit.view import curves
from kit.view.comparison import Comparison
from kit.view.report import write_report
from tests.view.builder import diagnosed, epoch_end_hang, healthy, long_hang, value


def report(tmp_path, *runs):
    return write_report(runs, tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_run_that_left_nothing_has_a_report(tmp_path):
    html = report(tmp_path, diagnosed(Recording(), Verdict("crashed", summary="no rank started")))

    assert "no rank started" in html
    assert "no collectives" in html


def test_the_parts_come_in_order(tmp_path):
    (tmp_path / "rank0.log").write_text("x" * 100_000 + "\nEpoch 0:  10%\rEpoch 0: \x1b[32m100%\x1b[0m\r\nlast words\n")
    run = epoch_end_hang(folder=tmp_path, values=[value("loss", 1, 2.0), value("loss", 2, 2.5, expected=3.25)])

    html = report(tmp_path, run)

    parts = ["rerun with --fix", "<iframe", "Where the ranks part", "1 wrong", "3.25", "2.13.0", "cores"]
    parts += ["ranktrace run ~/project/train.py", "<pre>Epoch 0: 100%\nlast words</pre>"]
    assert re.search(".*".join(map(re.escape, parts)), html, re.DOTALL)
    assert len(html) < 3_000_000


def test_nothing_private_is_in_the_page_or_in_its_packed_data(tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_TOKEN", "private-token")
    (tmp_path / "rank1.log").write_text("saved /Users/ada/x\nSOME_SECRET=private\nusing private-token\n")
    run = epoch_end_hang(key="/home/ada/key", source="open('/root/private-token')", folder=tmp_path)
    run.recording.launches[0].command += ["SOME_SECRET=private", "/home/ada/data"]
    trace = run.recording.attempt.traces[0]
    trace.process = replace(trace.process, host="private", rendezvous="private")

    html = report(tmp_path, run)

    packed = zlib.decompress(base64.b64decode(re.search(r"text/plain&#34;&gt;([^&]+)", html)[1])).decode("latin-1")
    assert "~/key" in packed
    assert "saved ~/x" in html
    assert not re.search("/home/|/Users/|/root/|private", re.sub(r"[\w+/]{200,}", "", html) + packed)


def test_folding_keeps_a_large_run_small(tmp_path):
    assert len(report(tmp_path, long_hang(64, 3000))) < 1_000_000


def test_before_and_after_have_timelines_counts_and_curves(tmp_path):
    before = epoch_end_hang(values=[value("$x_$", 1, 2.0, expected=3.0)])
    after = healthy(values=[value("$x_$", 1, 3.0), value("$x_$", 2, math.inf), value("other", 0, math.nan)])
    comparison = Comparison(before, after)

    for html in (comparison._repr_html_(), report(tmp_path, before, after)):
        assert html.count("<iframe") == 2
        assert html.count("data:image/png") == 3
        assert "16 to 18" in html
    assert re.search(r"metric compute +0 to 2 +0\n", repr(comparison))


def test_curves_line_up_by_step_and_mark_wrong_values():
    before = [value("b", 2, 5.0, expected=2.0)]
    after = [value("a", 0, 7.0), value("b", 1, 1.0), value("b", 2, 2.0)]

    (figure,), left_out = curves.draw(before, after)

    assert ([axes.get_title() for axes in figure.axes], left_out) == (["b", "a"], 0)
    drawn = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert drawn == [[[2, 5]], [[2, 5]], [[1, 1], [2, 2]], []]


def test_bad_arguments_are_one_clear_line(tmp_path):
    with pytest.raises(RanktraceError, match=r"^cannot write .*: Is a directory$"):
        write_report([healthy()], tmp_path)
    with pytest.raises(RanktraceError, match="not of 3"):
        write_report([healthy()] * 3, tmp_path / "report.html")
    with pytest.raises(RanktraceError, match="two runs"):
        kit.compare(kit.Run(healthy()), "runs/after")
