"""Times the views on generated runs. From the repository root: python -m tests.benchmarks.timeline"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from kit.view.report.report import write_report
from kit.view.timeline.timeline import Timeline
from tests.support.view_builder import long_hang

REPEATS = 3
DRAWING_TARGET_SECONDS = 2
REPORT_TARGET_BYTES = 10_000_000


def median_seconds(action):
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def time_in_chromium(path):
    """From navigation to the frame after the first drawing, and one more drawing of the whole run."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1400, "height": 1000})

        def load():
            page.goto(path.as_uri())
            page.frames[1].wait_for_selector("#lanes[data-axis]")
            page.frames[1].evaluate("new Promise(requestAnimationFrame)")

        loading = median_seconds(load)
        drawing = median_seconds(lambda: page.frames[1].evaluate("controls.draw()"))
        browser.close()
    return loading, drawing


def main(folder):
    run = long_hang(world=2, collectives=50_000)
    figure = median_seconds(lambda: Timeline(run, whole=True).save(folder / "timeline.png"))
    page = Timeline(run, whole=True).save(folder / "timeline.html")
    loading, drawing = time_in_chromium(page)
    print("100,000 collectives, all in view")
    print(f"  figure, from layout to PNG    {figure:6.2f} s")
    print(f"  Chromium, load and draw       {loading:6.2f} s   ({page.stat().st_size / 1e6:.1f} MB)")
    print(f"  Chromium, draw again          {drawing:6.3f} s")

    run = long_hang(world=1024, collectives=10_000)
    writing = median_seconds(lambda: write_report([run], folder / "report.html"))
    size = (folder / "report.html").stat().st_size
    print("1,024 ranks with 10,000 collectives each")
    print(f"  report                        {writing:6.2f} s   ({size / 1e6:.1f} MB)")
    return max(figure, loading) < DRAWING_TARGET_SECONDS and size < REPORT_TARGET_BYTES


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(Path(temporary)) else "a target was missed")
