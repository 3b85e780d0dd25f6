"""A real JupyterLab in a real browser, with real ranks."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.jobs import RANKTRACE, wait_until
from tests.notebooks.support import LAB_OPTIONS, NOTEBOOKS, family_in, lab_address

PATIENT = {"timeout": 120_000}
# Rank 1 is alive and outside any collective, so nothing but the user ends this job.
STALL = """\
import time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print("<b>past the first barrier</b>", flush=True)
if dist.get_rank() == 1:
    time.sleep(600)
dist.barrier()
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with family_in(tmp_path_factory.mktemp("lab")) as family:
        (family.folder / "stall.py").write_text(STALL)
        server = family.start(*RANKTRACE, "lab", *LAB_OPTIONS)
        family.address = lab_address(family)
        yield family
        server.terminate()
        server.wait(60)


def run_all(page, lab, name, notebook):
    nbformat.write(notebook, lab.folder / f"{name}.ipynb")
    page.goto(lab.address.replace("/lab?", f"/lab/workspaces/{name}/tree/{name}.ipynb?"))
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status === 'idle'", **PATIENT)
    command(page, "notebook:run-all-cells")


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def start_stalled_job(page, lab, name):
    notebook = nbformat.read(NOTEBOOKS / "investigate.ipynb", 4)
    parameters = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += f"\nscript, ranks, out = 'stall.py', 2, {name!r}"
    run_all(page, lab, name, notebook)
    live = page.locator(".ranktrace-live")
    expect(live).to_contain_text("<b>past the first barrier</b>", **PATIENT)
    expect(live).to_contain_text("waiting in barrier", **PATIENT)
    assert len(lab.alive("stall.py")) >= 2
    return live


def wait_for_no_rank(lab, script="stall.py"):
    wait_until(lambda: not lab.alive(script), "no rank is left", timeout=30)


def test_stop_ends_the_ranks_and_the_investigation_goes_on(page, lab):
    live = start_stalled_job(page, lab, "stop")

    live.get_by_role("button", name="Stop").click()

    wait_for_no_rank(lab)
    expect(page.locator(".rt-outcome").first).to_have_text("interrupted", **PATIENT)
    expect(live).to_have_count(0)
    wait_until((lab.folder / "stop/report.html").exists, "the later cells have run")
    stacks = page.locator(".jp-Cell", has_text="run.explore()")
    step = stacks.get_by_role("button", name=re.compile("Previous|Next"), disabled=False).first
    step.wait_for(**PATIENT)
    at_first = stacks.inner_text()
    step.click()
    wait_until(lambda: stacks.inner_text() != at_first, "the explorer takes a step", timeout=30)


def test_a_kernel_interrupt_ends_the_ranks_and_run_all(page, lab):
    start_stalled_job(page, lab, "interrupt")

    command(page, "notebook:interrupt-kernel")

    wait_for_no_rank(lab)
    expect(page.locator(".jp-Notebook")).to_contain_text("KeyboardInterrupt", **PATIENT)
    expect(page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
    assert (lab.folder / "interrupt/traced/verdict.json").exists()
    assert not (lab.folder / "interrupt/report.html").exists()


def test_a_kernel_restart_ends_the_ranks(page, lab):
    start_stalled_job(page, lab, "restart")

    command(page, "notebook:restart-kernel")
    page.locator(".jp-Dialog .jp-mod-accept").click()

    wait_for_no_rank(lab)


def test_the_panel_reruns_the_experiment_as_chosen(page, lab):
    notebook = nbformat.read(NOTEBOOKS / "01_epoch_end_deadlock.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [*cells[:2], next(cell for cell in cells if cell.source == "experiment.panel()")]
    run_all(page, lab, "panel", notebook)
    panel = page.locator(".ranktrace-panel")
    run_again = panel.get_by_role("button", name="Run again")

    run_again.click(**PATIENT)
    panel.get_by_role("button", name="Stop").click(**PATIENT)
    expect(panel.locator(".rt-outcome")).to_have_text("interrupted", **PATIENT)
    wait_for_no_rank(lab, "epoch_end.py")

    panel.get_by_label("progress_bar").uncheck()
    run_again.click()
    expect(panel.locator(".rt-outcome")).to_have_text("completed", **PATIENT)
    expect(panel).to_contain_text("6 of 6 logged values match", **PATIENT)
