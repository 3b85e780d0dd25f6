"""Shows a run while its ranks run: a panel in a notebook, plain messages under papermill, a line in a terminal."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from html import escape
from typing import Any

from ..diagnose.diagnosis import Diagnosis
from ..launch.job import run_job
from ..launch.options import Options
from ..launch.progress import Activity, Progress, RankProgress
from ..verdict.privacy import printable

_MAX_RANKS = 16
_OUTPUT_LINES = 6
_KEPT_CHARACTERS = 20_000


def watch(options: Options) -> Diagnosis:
    """Run with the display that suits this process. Stop returns the run so far; an interrupt is raised again."""
    kernel, stop = _kernel(), threading.Event()
    if kernel is None:
        from ..launch.console import Console

        with closing(Console()) as console:
            finished = run_job(options, console)
    elif _is_attended(kernel) and importlib.util.find_spec("ipywidgets"):
        with _displayed(LivePanel(options.name, stop.set), kernel) as panel:
            finished = run_job(options, panel.show, stop)
    else:
        finished = run_job(options, lambda progress: _print_all(_news(progress)))
    if finished.signal:
        print(f"Interrupted. The ranks have ended, and the run so far is in {finished.diagnosis.folder}", flush=True)
        finished.raise_signal()
    return finished.diagnosis


def _news(progress: Progress) -> list[str]:
    return [*progress.messages, progress.verdict] if progress.verdict else progress.messages


class LivePanel:
    """Each rank's position, the launcher's messages, rank 0's latest output, and a Stop button."""

    def __init__(self, name: str, stop: Callable[[], None]) -> None:
        import ipywidgets

        self.messages: list[str] = []
        self.stop, self._name, self._output = stop, name, ""
        self.button = ipywidgets.Button(
            description="Stop", icon="stop", button_style="danger", tooltip="End every rank"
        )
        self.button.on_click(lambda _: stop())
        self.title, self.body = ipywidgets.HTML(), ipywidgets.HTML()
        self.widget = ipywidgets.VBox([ipywidgets.HBox([self.button, self.title]), self.body])
        self.widget.add_class("ranktrace-live")
        self.show(Progress(0.0))

    def show(self, progress: Progress) -> None:
        self.messages += _news(progress)
        self._output = (self._output + progress.output)[-_KEPT_CHARACTERS:]
        self.title.value = f"<b>{escape(self._name)}</b> has run for {progress.elapsed:.0f} s"
        self.body.value = (
            _rank_table(progress.ranks)
            + _text_block("\n".join(self.messages), "white-space:pre-wrap")
            + ("<b>rank 0's output</b>" if self._output.strip() else "")
            + _text_block(_latest_lines(self._output), "opacity:.7;overflow:hidden;text-overflow:ellipsis")
        )


def _rank_table(ranks: list[RankProgress]) -> str:
    if not ranks:
        return "<div>Waiting for the ranks to start.</div>"
    # In a large job, the few ranks that are not waiting are the ones that hold up the rest.
    shown = sorted(
        sorted(ranks, key=lambda rank: rank.state is Activity.WAITING)[:_MAX_RANKS], key=lambda rank: rank.rank
    )
    rows = [_row("th", "rank", "epoch", "step", "hook", "collectives", "now")]
    for rank in shown:
        now = f"waiting in {rank.waiting_in}" if rank.waiting_in else rank.state
        rows.append(_row("td", rank.rank, rank.epoch, rank.step, rank.hook, rank.collectives, now))
    rest = f"<div>and {len(ranks) - len(shown)} more ranks</div>" if len(ranks) > len(shown) else ""
    return f'<table style="line-height:1.6">{"".join(rows)}</table>{rest}'


def _row(tag: str, *cells: object) -> str:
    texts = (escape("" if cell is None else str(cell)) for cell in cells)
    return (
        "<tr>" + "".join(f'<{tag} style="text-align:left;padding-right:2em">{text}</{tag}>' for text in texts) + "</tr>"
    )


def _text_block(text: str, style: str) -> str:
    return f'<pre style="line-height:1.4;margin:.5em 0;{style}">{escape(printable(text))}</pre>' if text else ""


def _latest_lines(output: str) -> str:
    """The last lines as a terminal would leave them: a progress bar redraws its line after a carriage return."""
    lines = (printable(line.rstrip().rpartition("\r")[2]) for line in output.split("\n"))
    return "\n".join([line[:200] for line in lines if line][-_OUTPUT_LINES:])


def _print_all(messages: list[str]) -> None:
    for message in messages:
        print(printable(message), flush=True)


def _kernel() -> Any:
    ipython = sys.modules.get("IPython")
    return getattr(ipython.get_ipython(), "kernel", None) if ipython else None


def _is_attended(kernel: Any) -> bool:
    """papermill and nbconvert tell the kernel that nobody is there to answer a prompt."""
    return kernel.get_parent().get("content", {}).get("allow_stdin", True)


@contextmanager
def _displayed(panel: LivePanel, kernel: Any) -> Iterator[LivePanel]:
    from IPython.display import display

    handle = display(panel.widget, display_id=True)
    try:
        with _clicks_delivered(panel, kernel):
            yield panel
    finally:
        # A saved notebook keeps the messages as text, and no reference to a widget that is gone.
        handle.update({"text/plain": ""}, raw=True)
        panel.widget.close()
        _print_all(panel.messages)


@contextmanager
def _clicks_delivered(panel: LivePanel, kernel: Any) -> Iterator[None]:
    """Let a click on Stop overtake the running cell.

    Widget messages queue behind the cell, unless the front end uses subshells, which JupyterLab does not by default.
    But ipykernel 7 receives every message on a thread of its own, so the click can be picked out there.
    """
    forward = getattr(kernel, "shell_channel_thread_main", None)
    if not (forward and getattr(kernel, "shell_channel_thread", None)):
        panel.button.disabled, panel.button.description = True, "Interrupt to stop"
        yield
        return
    session, stream, button_id = kernel.session, kernel.shell_stream, panel.button.model_id

    def is_click(frames: list[Any]) -> bool:
        try:
            message = session.deserialize(session.feed_identities(frames, copy=False)[1], content=False, copy=False)
            return message["msg_type"] == "comm_msg" and session.unpack(message["content"])["comm_id"] == button_id
        except (ValueError, TypeError, KeyError):
            return False  # the kernel reports a malformed message itself

    async def receive(frames: list[Any]) -> None:
        if is_click(frames):
            panel.stop()
        else:
            await forward(frames)

    stream.io_loop.add_callback(stream.on_recv, receive, copy=False)
    try:
        yield
    finally:
        stream.io_loop.add_callback(stream.on_recv, forward, copy=False)
