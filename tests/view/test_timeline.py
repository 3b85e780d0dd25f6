import subprocess
import sys

import pytest

from kit.errors import RanktraceError
from kit.format.records import State
from kit.model.collective import Site
from kit.model.recording import Recording
from kit.privacy.scrubber import Scrubber
from kit.verdict.verdict import Verdict
from kit.view.timeline.figure import for_page
from kit.view.timeline.layout import Layout
from kit.view.timeline.timeline import Timeline
from kit.view.timeline.windows import about, that_matters, whole_run
from tests.support.view_builder import GRADIENTS, Job, diagnosed, epoch_end_hang, finding, healthy, logged, long_hang


def texts(timeline):
    return [text.get_text() for text in timeline.figure.axes[0].texts]


def test_a_run_without_collectives_says_so():
    timeline = Timeline(diagnosed(Recording(), Verdict("crashed")), axis="time")

    assert "no collectives" in timeline._repr_html_()
    assert "This run recorded no collectives." in texts(timeline)


@pytest.mark.parametrize("axis", ["sequence", "time"])
def test_the_figure_opens_on_the_divergence_and_labels_it(axis):
    shown = texts(Timeline(epoch_end_hang(steps=50), axis=axis))

    assert {"the ranks part here", "rank 0 is reducing 'train_loss'", "never finished", "end of epoch 0"} <= set(shown)
    assert "epoch 0, step 50" in shown
    assert "epoch 0, step 2" not in shown


def test_the_axis_breaks_when_the_ranks_block_long_after_they_part():
    job = Job(2)
    job.train(5)
    parted = job.issue("barrier", logged("a"), [0]) | job.issue("barrier", logged("b"), [1])
    job.train(40)
    blocked = job.issue("all_reduce", logged("last"), [0], state=State.WAITING)

    shown = texts(Timeline(job.run(finding(parted, blocked))))

    assert {"a", "b", "last", "114", "more", "never", "came"} <= set(shown)


def test_a_thinned_figure_says_so_and_keeps_the_fault():
    shown = texts(Timeline(long_hang(2, 5000), whole=True))

    assert {"the ranks part here", "never finished", "paired, but not the same"} <= set(shown)
    assert any(text.startswith("Thinned") for text in shown)


def test_around_finds_a_step_a_key_an_epoch_s_end_and_another_run_s_fault():
    job = Job(2)
    job.train(20)
    job.step(20, done=True)
    job.issue("all_reduce", logged("rare"))
    for step in range(1, 20):
        job.step(step, epoch=1)
        job.issue("all_reduce", logged("loss"))
    run = job.run()

    assert "epoch 0, step 7" in texts(Timeline(run, around={"step": 7}))
    assert "rare" not in texts(Timeline(run))
    for target in ("rare", {"epoch": 0}, epoch_end_hang(steps=20)):
        assert "rare" in texts(Timeline(run, around=target))


def test_around_finds_a_step_of_a_plain_ddp_loop():
    job = Job(2)
    job.issue("broadcast", Site())
    for step in range(1, 61):
        job.moment = {"epoch": -1, "step": step}
        job.issue("all_reduce", GRADIENTS)
    run = job.run()

    shown = texts(Timeline(run, around={"step": 10}))

    assert "step 10" in shown
    assert "step 40" not in shown
    for target in ({"step": 0}, {"step": 61}, {"epoch": 0, "step": 10}):
        with pytest.raises(RanktraceError, match="no epochs, and its steps count from 1 to 60"):
            Timeline(run, around=target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": "wall"}, "axis must be"),
        ({"theme": "sepia"}, "theme must be"),
        ({"around": "nothing"}, "no key 'nothing'"),
        ({"around": {"step": 99}}, "no collective in step 99"),
        ({"around": {"batch": 1}}, "around must be"),
        ({"around": "loss", "whole": True}, "not both"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(RanktraceError, match=message):
        Timeline(healthy(), **options)


@pytest.mark.parametrize("axis", ["sequence", "time"])
def test_a_trace_with_no_stacks_steps_or_times_draws(axis):
    job = Job(3)
    job.issue("barrier", Site(), [0, 1], took=None)
    run = job.run(outcome="unknown")
    for trace in run.recording.attempt.traces.values():
        trace.calls["start"] = 0

    timeline = Timeline(run, axis=axis)

    assert "<iframe" in timeline._repr_html_()
    assert {"rank 0", "rank 2"} <= set(texts(timeline))
    assert "hook" not in texts(timeline)


@pytest.mark.filterwarnings("error")
def test_save_writes_each_format_whatever_the_key(tmp_path):
    timeline = Timeline(epoch_end_hang(steps=1, key="$\\nonsense{$ \u640d\u5931 \udc80"))

    starts = {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF", "html": b"<!doctype html>"}
    for extension, start in starts.items():
        assert timeline.save(tmp_path / "new" / f"t.{extension}").read_bytes().startswith(start)
    with pytest.raises(RanktraceError, match="must end in"):
        timeline.save(tmp_path / "t.txt")
    with pytest.raises(RanktraceError, match="cannot write"):
        timeline.save(tmp_path / "new" / "t.png" / "t.png")


def test_the_views_need_neither_torch_nor_jupyter_nor_pyplot():
    code = "import sys, kit.view.report.report, kit.api, kit.view.perfetto; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert "kit.view.timeline.figure" in loaded
    assert not {"torch", "IPython", "ipywidgets", "matplotlib.pyplot"} & set(loaded)


def test_a_page_s_figure_has_fewer_columns_and_keeps_the_one_asked_for():
    job = Job(2)
    job.issue("all_reduce", logged("first"))
    job.train(9)
    layout = Layout(job.run())

    assert [window[:2] for window in for_page(about(layout, "first"))] == [(0, 10)]
    assert [window[:2] for window in for_page(that_matters(layout))] == [(18, 28)]
    assert for_page(whole_run(layout)) == whole_run(layout)


def test_the_scrubbing_of_a_rendered_notebook_leaves_the_frame_s_code_alone():
    html = Timeline(epoch_end_hang(steps=1))._repr_html_()

    assert Scrubber().html(html) == html
