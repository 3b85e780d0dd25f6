"""The private transport of one run.

Meetings go through a Gloo group, or through local sockets where all ranks can use them. Everything else goes through
a corner of the job's store.
"""

from __future__ import annotations

import json
import time
import uuid
from array import array
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import torch_internals
from .errors import SafeLoggingError, name_ranks
from .local_links import LocalLinks
from .mailbox import Mailbox
from .observer import Observer
from .progress import Progress

_ROLL_CALL_S = 2.0
_FAILURE = "failure"
_START = "start of the run"

# Closing a Gloo group resets its sockets, which can cut off a rank that is still reading the last message.
# So the group of a finished run stays open until the next run has connected.
_finished_group: list[Any] = []


class Channel:
    def __init__(self, rank: int, size: int, timeout: timedelta, progress: Progress, observer: Observer | None) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.observer = observer
        self._everyone = tuple(range(size))
        self._progress = progress
        self._collectives = 0
        self._whereabouts: dict[int, tuple[int, str | None]] = {}
        self._store: Any = None
        self._group: Any = None
        self._links: LocalLinks | None = None
        self.mailbox = Mailbox(rank)
        self.mailbox.handlers.update(where=self._say_where, here=self._note_where)

    def connect(self) -> None:
        if self.observer is not None:
            self.observer.meeting_began(_START, self._everyone)
        try:
            self._connect()
        finally:
            if self.observer is not None:
                self.observer.wait_ended(self._group is not None)
        seconds, gather = self.timeout.total_seconds(), partial(self.gather_plain, _START)
        self._links = LocalLinks.connect(self.rank, self.size, seconds, gather)

    def _connect(self) -> None:
        job = torch_internals.job_store()
        runs = job.add(f"ranktrace/runs/{self.rank}", 1)
        run = f"ranktrace/{runs}"
        # Restarts can share a server, and only the job's own handle tells them apart.
        job.set(f"{run}/{self.rank}", uuid.uuid4().hex)
        try:
            job.wait([f"{run}/{rank}" for rank in self._everyone], self.timeout)
        except RuntimeError as error:
            missing = [rank for rank in self._everyone if job.add(f"ranktrace/runs/{rank}", 0) < runs]
            raise SafeLoggingError(
                f"SafeLogging waited {self.timeout.total_seconds():g} s at the start of the run for "
                f"{name_ranks(missing)}. Every rank's Trainer needs the callback."
            ) from error
        prefix = f"ranktrace/{job.get(f'{run}/0').decode()}"
        self._store = dist.PrefixStore(prefix, torch_internals.connect_again(job, self.timeout))
        self.mailbox.attach(self._store, dist.PrefixStore(prefix, torch_internals.connect_again(job, self.timeout)))
        self._group = torch_internals.private_gloo_group(
            dist.PrefixStore("gloo", self._store), self.rank, self.size, self.timeout
        )
        _finished_group.clear()

    def gather(self, point: str, numbers: list[float]) -> Tensor:
        """One collective. Every rank passes equally many numbers, and gets a row for each rank."""
        received = self._gather(point, array("d", numbers).tobytes())
        return torch.frombuffer(received, dtype=torch.float64).view(self.size, len(numbers))

    def gather_plain(self, point: str, message: Any) -> list[Any]:
        """Two collectives. Every rank gets every rank's JSON data."""
        data = json.dumps(message, separators=(",", ":")).encode()
        longest = int(self.gather(point, [len(data)]).max())
        received = self._gather(point, data.ljust(longest))
        return [json.loads(received[start : start + longest]) for start in range(0, len(received), longest)]

    def _gather(self, point: str, data: bytes) -> bytearray:
        self._collectives += 1
        if self.observer is not None:
            self.observer.meeting_began(point, self._everyone)
        began, succeeded = time.monotonic(), False
        try:
            received = self._through_gloo(data) if self._links is None else self._links.exchange(data)
            succeeded = True
        except (RuntimeError, OSError) as error:
            raise SafeLoggingError(self._explain(point, time.monotonic() - began)) from error
        finally:
            if self.observer is not None:
                self.observer.wait_ended(succeeded)
        return received

    def _through_gloo(self, data: bytes) -> bytearray:
        # Gloo's threads are outside inference mode, and could not write to a tensor that was made inside it.
        with torch.inference_mode(False):
            row = torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()
            rows = row.new_empty((self.size, len(row)))
            self._group.allgather([list(rows.unbind())], [row]).wait()
            received = bytearray(rows.numel())
            torch.frombuffer(received, dtype=torch.uint8).copy_(rows.view(-1))
        return received

    def _explain(self, point: str, waited: float) -> str:
        missing = {} if self.failure() else self._roll_call()
        if failure := self.failure():
            return failure
        who = "; ".join(f"{name_ranks(ranks)} ({where})" for where, ranks in missing.items()) or "the other ranks"
        if waited < 0.99 * self.timeout.total_seconds():
            return f"SafeLogging lost contact with {who} at the meeting point '{point}'. Look for their own error."
        return (
            f"SafeLogging waited {self.timeout.total_seconds():g} s at the meeting point '{point}' for {who}. "
            "A collective in the script that not every rank issues before this point would cause that."
        )

    def _roll_call(self) -> dict[str, list[int]]:
        """The ranks that have not reached this collective, by where they are."""
        others = [rank for rank in self._everyone if rank != self.rank]
        with suppress(RuntimeError):  # The store goes down with rank 0.
            for rank in others:
                self.mailbox.send(rank, "where")
            self.mailbox.wait_for(lambda: len(self._whereabouts) == len(others), _ROLL_CALL_S)
        missing: dict[str, list[int]] = {}
        for rank in others:
            if rank not in self._whereabouts:
                missing.setdefault("no answer", []).append(rank)
            elif self._whereabouts[rank][0] < self._collectives:
                hook = self._whereabouts[rank][1]
                missing.setdefault(f"in {hook}" if hook else "between hooks", []).append(rank)
        return missing

    def _say_where(self, sender: int, _: Any) -> None:
        self.mailbox.send(sender, "here", [self._collectives, self._progress.hook])

    def _note_where(self, sender: int, where: Any) -> None:
        self._whereabouts[sender] = (where[0], where[1])

    def failure(self) -> str | None:
        """What the first rank to fail had to say."""
        with suppress(RuntimeError):
            if self._store.add("failed", 0):
                return self._store.get(_FAILURE).decode()
        return None

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks why this one is leaving, and wake those that wait for it in a meeting."""
        if self.observer is not None:
            self.observer.leaving(error)
        if self._store is not None:
            note = str(error)
            if not isinstance(error, SafeLoggingError):
                note = f"SafeLogging stopped waiting because rank {self.rank} raised {type(error).__name__}: {error}"
            with suppress(RuntimeError):
                self._store.compare_set(_FAILURE, "", note)
                self._store.add("failed", 1)
        self._disconnect()

    def close(self) -> None:
        _finished_group.append(self._group)
        self._disconnect()

    def _disconnect(self) -> None:
        if self._links is not None:
            self._links.close()
        self._group = self._links = None
        self.mailbox.stop()
        # The channel is in a reference cycle, which would keep these connections open until a full collection.
        self._store = None
        self.mailbox.attach(None, None)
