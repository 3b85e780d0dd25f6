"""The words that the views use for a collective, a moment and the way a rank ended."""

from __future__ import annotations

import os
import signal
from typing import NamedTuple

import numpy as np

from ..format.entries import Frame
from ..format.moment import Moment, Phase, Stage
from ..format.records import State
from ..model.collective import Collective, Signature, Site
from ..model.trace import Trace
from ..verdict.verdict import name_ranks
from .privacy import scrub

FINISHED, UNFINISHED, FAILED = range(3)
FATES = ("finished", "never finished", "ended in an error")

_SHORT_NAMES = {
    "save": "saving",
    "choose": "checkpoint",
    "ddp": "DDP set-up",
    "ddp forward": "DDP forward",
    "group": "new group",
    "step": "step start",
}
_LOOPS: dict[int, str] = {Stage.VALIDATE: "validation", Stage.TEST: "testing", Stage.PREDICT: "prediction"}


def fates(calls: np.ndarray) -> np.ndarray:
    """FINISHED, UNFINISHED or FAILED for each call. A dump's calls can be done without having an end time."""
    state = calls["state"]
    unfinished = (state == State.WAITING) | ((calls["end"] == 0) & (state != State.DONE))
    return np.where(state == State.FAILED, FAILED, unfinished).astype(np.uint8)


def one_line(text: str, limit: int = 300) -> str:
    text = " ".join(scrub(text).split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def line_label(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}"


def user_line(site: Site) -> Frame | None:
    """For a key, the line that logged it: when Lightning reads the key, the innermost is only `trainer.fit`."""
    return site.logged_at or next(iter(site.user_frames), None)


def short_name(site: Site) -> str:
    """What a box is labelled with: the key if there is one."""
    purpose = site.purpose
    if site.meeting:
        return "SafeLogging"
    if site.key or site.metric:
        return site.key or site.metric
    if purpose.kind == "script":
        return line_label(site.user_frames[0]) if site.user_frames else ""
    return _SHORT_NAMES.get(purpose.name, purpose.name) or purpose.kind


def doing(site: Site, op: str) -> str:
    """Completes "rank 0 is ...". The script's own collectives are best known by their op and line."""
    if site.purpose.kind != "script":
        return site.purpose.doing
    return f"in {op}" + (f" at {line_label(site.user_frames[0])}" if site.user_frames else "")


def contrast(collectives: list[Collective]) -> list[str]:
    """What each is doing. If that sounds the same for all, it adds the first thing in which they do differ."""
    doings = [one_line(doing(each.site, each.op)) for each in collectives]
    differences = (
        [each.op for each in collectives],
        [f"{each.elements:,} {each.signature.dtype} element{'s' * (each.elements != 1)}" for each in collectives],
        [one_line(request(each.signature)) for each in collectives],
        [one_line(f"group {each.communicator.name}") for each in collectives],
        [one_line(each.where) for each in collectives],
    )
    details = next((texts for texts in differences if len(set(texts)) > 1), None)
    if details is None or len(set(doings)) > 1:
        return doings
    return [f"{text} ({detail})" for text, detail in zip(doings, details, strict=True)]


def request(signature: Signature) -> str:
    """What a collective asks for: "float32 [3, 4], sum, among ranks 0-3"."""
    shapes = " ".join(str(list(shape)) if shape else "scalar" for shape in signature.shapes[:3])
    parts = [f"{signature.dtype} {shapes}{' …' * (len(signature.shapes) > 3)}".strip(), signature.reduce]
    if signature.root is not None:
        parts.append(f"root rank {signature.root}")
    if signature.peer is not None:
        parts.append(f"{'to' if signature.op == 'send' else 'from'} rank {signature.peer}")
    elif signature.communicator.ranks:
        parts.append(f"among {name_ranks(signature.communicator.ranks)}")
    return ", ".join(filter(None, parts))


def step_label(moment: Moment) -> str:
    if moment.stage in _LOOPS and not moment.current_step:
        edge = "end" if moment.phase & Phase.EVAL_LOOP_DONE else "start"
        return f"epoch {moment.epoch}, " * (moment.epoch >= 0) + f"{edge} of {_LOOPS[moment.stage]}"
    if moment.epoch >= 0 and moment.phase & Phase.TRAIN_LOOP_DONE and not moment.evaluating:
        return f"end of epoch {moment.epoch}"
    return str(moment)


class Ending(NamedTuple):
    """How a rank ended: a few words, then up to two lines of detail."""

    title: str
    details: tuple[str, ...] = ()
    alarming: bool = False
    row: int | None = None  # of the collective that it ended in


def ending(trace: Trace, fate: np.ndarray, completed: bool) -> Ending:
    """`fate` is `fates(trace.calls)`, and `completed` says whether the run as a whole did."""
    failure = trace.exit.failure
    if failure and (failure.fatal or trace.exit.status) and not failure.from_peer:
        frame = next((frame for frame in reversed(failure.stack) if frame.user), None)
        title = "killed by a signal" if failure.kind == "signal" else f"raised {failure.kind}"
        return _ending(title, [failure.message, line_label(frame) if frame else ""], True)
    if completed:
        return Ending("ran to the end")
    if trace.incomplete:
        return _ending("trace stops early", [trace.incomplete], False)
    state = trace.calls["state"]
    waiting = np.flatnonzero(state == State.WAITING)
    if len(waiting):
        return _ending_in("stuck in", trace, waiting[-1])
    if len(state) and fate[-1] == FAILED and trace.exit.status != 0:
        return _ending_in("failed in", trace, len(state) - 1)
    if trace.exit.status == 0 or trace.is_exiting:
        return Ending("reached the end of the script")
    unfinished = np.flatnonzero((fate == UNFINISHED) & (state != State.WITHDRAWN))
    if len(unfinished):
        return _ending_in("never finished", trace, unfinished[0])
    site = trace.heartbeat.whereabouts
    if site and (site.stack or site.hook):
        line = line_label(site.user_frames[0]) if site.user_frames else ""
        return _ending("outside any collective", [site.hook or step_label(trace.heartbeat.moment), line], True)
    return Ending(_exit_words(trace.exit.status))


def _exit_words(status: int | None) -> str:
    if status is None:
        return "issued nothing more"
    names = {each.value: each.name for each in signal.Signals}
    return f"ended by {names.get(-status, 'a signal')}" if status < 0 else f"exited with status {status}"


def _ending_in(verb: str, trace: Trace, index: int) -> Ending:
    collective = trace.collective(index)
    site, line = collective.site, user_line(collective.site)
    purpose = "" if site.purpose.kind == "script" else site.purpose.doing
    op = {"meeting": "a meeting point", "read": "a read"}.get(collective.op, collective.op)
    return _ending(f"{verb} {op}", [purpose, line_label(line) if line else ""], True)._replace(row=int(index))


def _ending(title: str, details: list[str], alarming: bool) -> Ending:
    return Ending(one_line(title), tuple(one_line(detail) for detail in details if detail), alarming)
