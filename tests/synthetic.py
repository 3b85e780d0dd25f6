"""Plays multi-rank schedules without processes, and gives the recording that the probe would have made."""

import dataclasses
import random
from collections import Counter
from typing import NamedTuple

import numpy as np

from kit.format.entries import Frame, Process
from kit.format.launch import Launch
from kit.format.records import RankFlag, State
from kit.model.collective import Communicator, Signature, Site
from kit.model.recording import Attempt, Recording
from kit.model.trace import CALL_DTYPE, Trace
from kit.sources.one_stream import assume_one_stream


class Op(NamedTuple):
    op: str
    communicator: Communicator
    line: int
    elements: int = 1
    key: str = ""
    peer: int | None = None
    root: int | None = None
    waits: bool = True
    timed: bool = False


def world(size, name="0", **options):
    return Communicator(name, tuple(range(size)), "gloo", **options)


def end(trace, last_seen=None, flags=None, **facts):
    """`facts` are fields of the trace's `exit`."""
    heartbeat = trace.heartbeat
    heartbeat.time = heartbeat.time if last_seen is None else last_seen
    heartbeat.flags = heartbeat.flags if flags is None else flags
    trace.exit = dataclasses.replace(trace.exit, **facts)


class Simulation:
    """On a device, hosts issue everything at once and their streams then run it in order, as with NCCL."""

    def __init__(self, programs, on_device=False):
        self.programs, self.on_device = programs, on_device
        self.rows = [[] for _ in programs]
        self.positions = [Counter() for _ in programs]
        self.left = set()
        self.clock = 1

    def _front(self, rank):
        waited = (row for row in self.rows[rank] if row["op"].waits and not row["end"])
        return next(waited, None)

    def _begun(self, rank):
        rows, front = self.rows[rank], self._front(rank)
        return rows[: rows.index(front) + 1] if front else rows

    def _can_finish(self, rank, row):
        op = row["op"]
        if op.peer is not None:
            wanted = ({"send": "recv", "recv": "send"}[op.op], op.communicator, rank, row["position"])
            theirs = self._begun(op.peer)
            return any(
                (each["op"].op, each["op"].communicator, each["op"].peer, each["position"]) == wanted for each in theirs
            )
        needed = (
            op.communicator.ranks if op.root in (None, rank) else [op.root]
        )  # A broadcast's leaves need only its root.
        wanted = (op.op, op.elements, op.root, op.communicator, row["position"])
        return all(
            any(
                (*each["op"][0:4:3], each["op"].root, each["op"].communicator, each["position"]) == wanted
                for each in self._begun(other)
            )
            for other in needed
        )

    def _moves(self):
        for rank, program in enumerate(self.programs):
            if rank in self.left:
                continue
            rows = self.rows[rank]
            yield from ((rank, row) for row in self._begun(rank) if not row["end"] and self._can_finish(rank, row))
            if len(rows) < len(program) and (self.on_device or not self._front(rank)):
                yield rank, "issue"
            elif len(rows) == len(program) and all(row["end"] for row in rows):
                yield rank, "leave"

    def play(self, seed=0):
        """Yields after every move, in a random legal order, until no rank can move."""
        chance = random.Random(seed)
        while moves := list(self._moves()):
            rank, move = chance.choice(moves)
            self.clock += 1
            if move == "leave":
                self.left.add(rank)
            elif move == "issue":
                op = self.programs[rank][len(self.rows[rank])]
                channel = op.communicator if op.peer is None else (op.communicator, op.op, op.peer)
                self.positions[rank][channel] += 1
                self.rows[rank].append(
                    {"op": op, "position": self.positions[rank][channel], "start": self.clock, "end": 0}
                )
            else:
                move["end"] = self.clock
            yield

    def finish(self, seed=0):
        for _ in self.play(seed):
            pass
        return self.recording()

    def recording(self):
        traces = {rank: self._trace(rank) for rank in range(len(self.programs))}
        ended = len(self.left) == len(self.programs)
        return Recording([Attempt(traces)], [Launch(ended=self.clock * ended, status=0 if ended else None)])

    def _trace(self, rank):
        rows = self.rows[rank]
        trace = Trace(Process(rank, len(self.programs)), np.zeros(len(rows), CALL_DTYPE))
        trace.heartbeat.time = self.clock
        trace.heartbeat.flags = RankFlag.EXITING if rank in self.left else 0
        for index, row in enumerate(rows):
            op = row["op"]
            frame = Frame("train.py", op.line, "main", f"line {op.line}", True)
            site = Site((frame,))
            if op.key:
                site = dataclasses.replace(site, key=op.key, level="step", logged_at=frame)
            dtype = "" if op.op == "barrier" else "float32"
            trace.sites.append(site)
            trace.signatures.append(
                Signature(op.op, op.communicator, dtype, root=op.root, peer=op.peer, on_device=self.on_device)
            )
            state = State.DONE if row["end"] else State.WAITING if op.waits else State.OUTSTANDING
            fields = {"site": index, "signature": index, "elements": op.elements, "state": state, "epoch": -1}
            for name, value in {
                **fields,
                "flags": op.timed,
                **{name: row[name] for name in row.keys() - {"op"}},
            }.items():
                trace.calls[name][index] = value
        assume_one_stream(trace)
        return trace
