import re

import pytest
from playwright.sync_api import expect

from kit.view import canvas
from kit.view.report import write_report
from kit.view.timeline import Timeline
from tests.view.builder import epoch_end_hang, long_hang


class Canvas:
    """The timeline of a file that was opened with the network blocked."""

    def __init__(self, page, path):
        self.page, self.trouble = page, []
        page.route(re.compile("^(?!file:)"), lambda route: (self.trouble.append(route.request.url), route.abort()))
        page.on("pageerror", lambda error: self.trouble.append(error))
        page.on("console", lambda message: self.trouble.append(message.text))
        page.goto(path.as_uri())
        page.locator("iframe").scroll_into_view_if_needed()
        self.frame = page.frames[1]
        self.status, self.tip = self.frame.locator("#status"), self.frame.locator("#tip")
        expect(self.status).to_contain_text("in view")

    def view(self):
        self.frame.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return [float(self.frame.locator("#lanes").get_attribute(f"data-{end}")) for end in ("low", "high")]

    def press(self, name):
        self.frame.get_by_role("button", name=name).click()

    def point_at(self, lane, role):
        """Move the mouse to a marked collective, and return where that is."""
        x, y = self.frame.evaluate(
            """([number, role]) => {
                const { painter, run } = controls, lane = run.lanes[number];
                const [left, right] = painter.faultEdges(lane, lane.marks[role]);
                return [(left + right) / 2, painter.top + lane.y.box + 30];
            }""",
            [lane, role],
        )
        box = self.frame.locator("#lanes").bounding_box()
        self.page.mouse.move(box["x"] + x, box["y"] + y, steps=2)
        return box["x"] + x, box["y"] + y


def test_a_report_zooms_pans_and_explains_the_fault_offline(page, tmp_path):
    timeline = Canvas(page, write_report([epoch_end_hang(steps=30)], tmp_path / "report.html"))
    low, high = timeline.view()
    expect(page.locator(".rt-timeline img")).to_be_hidden()

    x, y = timeline.point_at(0, "parted")
    page.mouse.wheel(0, -300)
    expect(timeline.status).not_to_contain_text("24 of")
    zoomed_low, zoomed_high = timeline.view()
    assert low < zoomed_low < 90 < zoomed_high <= high

    page.mouse.move(x - 400, y)
    page.mouse.down()
    page.mouse.move(x, y, steps=3)
    page.mouse.up()
    panned_low, panned_high = timeline.view()
    assert panned_low < zoomed_low - 1
    assert panned_high - panned_low == pytest.approx(zoomed_high - zoomed_low)

    for axis in ("Time", "Sequence"):
        timeline.press(axis)
        timeline.press("Divergence")
        timeline.point_at(0, "blocked")
        for text in (
            "rank 0: all_reduce, reducing 'train_loss'",
            "never finished",
            "train.py:21",
            "rank 1: all_gather",
        ):
            expect(timeline.tip).to_contain_text(text)
        assert (timeline.view()[1] < 1) == (axis == "Time")
    assert timeline.trouble == []


def test_a_thinned_and_cut_canvas_says_so_and_keeps_the_fault(page, tmp_path, monkeypatch):
    monkeypatch.setattr(canvas, "MOST_COLLECTIVES", 50_000)
    timeline = Canvas(page, Timeline(long_hang(8, 50_000), whole=True).save(tmp_path / "timeline.html"))

    expect(timeline.status).to_contain_text("Thinned")
    expect(timeline.status).to_contain_text("holds the 50,000 collectives nearest")
    timeline.point_at(1, "parted")
    expect(timeline.tip).to_contain_text("ranks 1-7: barrier, computing MeanSquaredError")
    expect(timeline.tip).to_contain_text("Paired with rank 0: barrier, reducing 'train_loss'")

    timeline.press("Divergence")
    expect(timeline.status).not_to_contain_text("Thinned")
    assert timeline.trouble == []


def test_markup_stays_text_and_the_image_stands_in_for_a_stripped_frame(page, tmp_path):
    key = '</script></iframe>"><u>$x$'
    (tmp_path / "rank0.log").write_text(f"</pre>{key}")
    run = epoch_end_hang(key=key, source=f"{key} \udc80", folder=tmp_path)
    page.emulate_media(color_scheme="dark")
    timeline = Canvas(page, write_report([run], tmp_path / "report.html"))

    timeline.point_at(0, "parted")
    expect(timeline.tip).to_contain_text(key)
    expect(page.locator(".rt-headline")).to_contain_text(key)
    assert page.locator("u, script").count() == timeline.frame.locator("u").count() == 0
    expect(timeline.frame.locator("body")).to_have_css("background-color", "rgb(20, 23, 27)")

    page.evaluate("document.querySelector('iframe').remove()")
    expect(page.locator(".rt-timeline img")).to_be_visible()
    assert timeline.trouble == []


def test_a_narrow_frame_shows_fewer_columns_and_keeps_the_fault(page, tmp_path):
    timeline = Canvas(page, Timeline(epoch_end_hang(steps=30)).save(tmp_path / "timeline.html"))
    assert timeline.view() == [80, 92]

    page.set_viewport_size({"width": 700, "height": 700})

    expect(timeline.status).not_to_contain_text("24 of")
    low, high = timeline.view()
    assert 84 < low < 90 < high
