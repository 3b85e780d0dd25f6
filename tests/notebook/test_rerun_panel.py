from kit.errors import RanktraceError
from kit.notebook.rerun_panel import RerunPanel
from kit.view.table import Table


def panel_with(rerun):
    return RerunPanel(
        rerun, lambda run: [Table([], [[f"about {run}"]])], ranks=6, switches={"sync_dist": True, "fix": False}
    )


def result_of(panel):
    return str(panel.widget.children[-1].outputs)


def test_nothing_runs_until_the_button_is_pressed_and_then_with_what_was_chosen():
    calls = []
    panel = panel_with(lambda **chosen: calls.append(chosen) or "the run")
    panel.controls["fix"].value = True
    assert calls == []

    panel.button.click()

    assert calls == [{"ranks": 6, "sync_dist": True, "fix": True}]
    assert "about the run" in result_of(panel)


def test_a_double_click_starts_one_run_and_a_later_click_another():
    calls = []
    panel = panel_with(lambda **chosen: calls.append(chosen))
    clicked = panel.button

    clicked.click()
    clicked.click()
    assert len(calls) == 1

    panel.button.click()
    assert len(calls) == 2


def test_a_run_that_cannot_start_says_why_and_can_be_tried_again():
    def refuse(**chosen):
        raise RanktraceError("there is no GPU")

    panel = panel_with(refuse)

    panel.button.click()

    assert "there is no GPU" in result_of(panel)
    assert not panel.button.disabled


def test_without_a_kernel_a_sentence_stands_in_for_the_controls():
    bundle = panel_with(dict)._repr_mimebundle_()

    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert "ranks, sync_dist, fix" in bundle["text/html"]
