"""Runs with a verdict written by hand, so that the views are tested apart from the diagnosis."""

from collections import Counter
from pathlib import Path

import numpy as np

from kit.diagnose.audit import LoggedValue
from kit.diagnosis import Diagnosis
from kit.format.entries import Process
from kit.format.frames import Frame
from kit.format.launch import Launch
from kit.format.moment import Stage
from kit.format.records import State
from kit.model import purposes
from kit.model.collective import Communicator, Signature, Site
from kit.model.recording import Attempt, Recording
from kit.model.trace import CALL_DTYPE, Trace
from kit.verdict.verdict import Finding, Mark, Place, Side, Verdict

START = 1_700_000_000 * 10**9
MILLISECOND = 10**6
SCRIPT = "/home/ada/project/train.py"
LIBRARY = "/home/ada/venv/lib/python3.11/site-packages"
MAIN = Frame(SCRIPT, 40, "<module>", "trainer.fit(model)", True)
LOOP = Frame(f"{LIBRARY}/lightning/pytorch/loops/fit_loop.py", 205, "run", "self.advance()")
BACKWARD = Frame(f"{LIBRARY}/torch/autograd/graph.py", 8, "_engine_run_backward")
GRADIENTS = Site((MAIN, LOOP, BACKWARD), "backward", stack_purpose=purposes.GRADIENTS)
COMPUTE = Frame(SCRIPT, 26, "on_train_epoch_end", "error = self.error.compute()", True)
METRIC = Site((MAIN, LOOP, COMPUTE), "on_train_epoch_end", metric="MeanSquaredError")


def own(line):
    return Site((Frame(SCRIPT, line, "main", "dist.all_reduce(total)", True),))


def logged(key, hook="training_step", source=None):
    line = Frame(SCRIPT, 21, "training_step", source or f"self.log({key!r}, loss, sync_dist=True)", True)
    return Site((MAIN, LOOP, line) if hook == "training_step" else (MAIN, LOOP), hook, key, "step", line)


def diagnosed(recording, verdict, values=(), folder=Path("no-such-folder")):
    diagnosis = Diagnosis(folder, recording)
    diagnosis.raw_verdict, diagnosis.values = verdict, list(values)
    return diagnosis


class Job:
    """Issues collectives on some ranks of a world, a millisecond apart. The probe counts positions from 1."""

    def __init__(self, world, counts_from=0):
        self.counts_from = counts_from
        self.world = Communicator("0", tuple(range(world)), "gloo")
        process = {"python": "3.11.7", "torch": "2.13.0", "lightning": "2.6.6", "device": "cpu"}
        self.traces = {rank: Trace(Process(rank, world, **process)) for rank in range(world)}
        self.records = {rank: [] for rank in range(world)}
        self.positions = Counter()
        self.moment = {"epoch": -1}

    def step(self, step, epoch=0, done=False):
        self.moment = {"run": 1, "stage": Stage.TRAIN, "epoch": epoch, "step": step, "phase": int(done)}

    def issue(self, op, site, ranks=None, group=None, state=State.DONE, took=0.6, elements=1, **signature):
        """Returns the row that the collective got on each rank."""
        group, rows = group or self.world, {}
        for rank in group.ranks if ranks is None else ranks:
            trace, records = self.traces[rank], self.records[rank]
            start = START + len(records) * MILLISECOND + rank * 1000
            route = (op, signature.get("peer"), signature.get("tag")) if op in ("send", "recv") else None
            channel = rank, group, route
            finished = state in (State.DONE, State.FAILED) and took is not None
            records.append(
                {
                    **self.moment,
                    "start": start,
                    "end": start + int(took * MILLISECOND) if finished else 0,
                    "state": state,
                    "elements": elements,
                    "position": self.positions[channel] + (0 if route else self.counts_from),
                    "site": _interned(trace.sites, site),
                    "signature": _interned(
                        trace.signatures, Signature(op, group, "float32", ((elements,),), **signature)
                    ),
                }
            )
            self.positions[channel] += 1
            rows[rank] = len(records) - 1
        return rows

    def train(self, steps, key="loss"):
        for step in range(1, steps + 1):
            self.step(step)
            self.issue("barrier", logged(key))
            self.issue("all_reduce", logged(key))
            self.issue("all_reduce", GRADIENTS, elements=161)

    def run(self, finding=None, outcome=None, **fields):
        for rank, records in self.records.items():
            calls = self.traces[rank].calls = np.zeros(len(records), CALL_DTYPE)
            for name in CALL_DTYPE.names:
                calls[name] = [record.get(name, 0) for record in records]
            self.traces[rank].heartbeat.time = START + (len(records) + 200) * MILLISECOND
        launch = Launch(command=["ranktrace", "run", SCRIPT], script=SCRIPT, cwd="/home/ada", hardware={"cores": 2})
        outcome = outcome or ("deadlock" if finding else "completed")
        verdict = Verdict(outcome, [finding] if finding else [], "a summary", ranks=len(self.traces), backend="gloo")
        return diagnosed(Recording([Attempt(self.traces)], [launch]), verdict, **fields)


def _interned(table, item):
    if item not in table:
        table.append(item)
    return table.index(item)


def finding(parted=(), blocked=(), **fields):
    marks = [
        Mark(*row, role) for role, rows in (("parted", parted), ("blocked", blocked)) for row in dict(rows).items()
    ]
    return Finding(**{"severity": "error", "kind": "mismatch", "headline": "deadlock", "marks": marks, **fields})


def healthy(world=2, steps=8, **fields):
    job = Job(world)
    job.train(steps)
    return job.run(**fields)


def epoch_end_hang(world=2, steps=8, key="train_loss", odd=0, source=None, **fields):
    """One rank reduces a key while the others compute a metric: the barriers pair up, and the next two never do."""
    job, others = Job(world, counts_from=1), [rank for rank in range(world) if rank != odd]
    job.train(steps)
    job.step(steps, done=True)
    reading = logged(key, "on_train_epoch_end", source)
    parted = job.issue("barrier", reading, [odd]) | job.issue("barrier", METRIC, others)
    blocked = job.issue("all_reduce", reading, [odd], state=State.WAITING)
    blocked |= job.issue("all_gather", METRIC, others, state=State.WAITING)
    places = [
        Place([odd], SCRIPT, 21, "logged here", reading.logged_at.source),
        Place(others, SCRIPT, 26, "computed here", COMPUTE.source),
    ]
    sides = [
        Side([odd], "all_reduce", "on_train_epoch_end, epoch 0", "read by the progress bar", places[:1]),
        Side(others, "all_gather", "on_train_epoch_end, epoch 0", "", places[1:]),
    ]
    headline = f"deadlock: rank {odd} is reducing {key!r} while the others are computing MeanSquaredError"
    details = {"keys": [key], "ranks": [odd], "places": places, "sides": sides, "notes": ["two barriers paired up"]}
    return job.run(finding(parted, blocked, headline=headline, help="rerun with --fix", **details), **fields)


def long_hang(world, collectives):
    """`epoch_end_hang` with about that many collectives on each rank, made by repeating its first step."""
    run, steps = epoch_end_hang(world, steps=1), (collectives - 2) // 3
    rows = np.r_[np.tile([0, 1, 2], steps), 3, 4]
    random = np.random.default_rng(0)
    for trace in run.recording.attempt.traces.values():
        calls = trace.calls = trace.calls[rows]
        calls["position"] = np.arange(len(rows)) + 1
        calls["step"] = np.minimum(np.arange(len(rows)) // 3 + 1, steps)
        calls["start"] = START + np.arange(len(rows)) * MILLISECOND + random.integers(0, 300_000, len(rows))
        calls["end"][:-1] = calls["start"][:-1] + random.integers(50_000, 600_000, len(rows) - 1)
        trace.heartbeat.time = int(calls["start"][-1]) + 200 * MILLISECOND
    for mark in run.verdict.findings[0].marks:
        mark.index += len(rows) - 5
    return run


def value(name, step, reported, expected=None, epoch=0):
    expected = reported if expected is None else expected
    inputs = {0: (expected - 1, 4.0), 1: (expected + 1, 4.0)}
    level = "step" if step else "epoch"
    ranks = {0: reported, 1: reported}
    return LoggedValue(name, name, level, "train", epoch, step, True, "mean", ranks, inputs, expected, 1e-6, step, MAIN)
