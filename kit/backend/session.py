"""The backend of one Trainer call: when to meet, and what each read needs. It knows nothing private to Lightning."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

from . import metric_objects, torch_internals
from .book import Book, Stock
from .channel import Channel
from .entries import EVERYONE, Declaration, Entry
from .meetings import Meetings, Outcome, Point
from .observer import current_observer
from .progress import Progress
from .reads import Reads
from .registry import Registry

LOOPS = ("fit", "fit_validation", "validate", "test")


class Session:
    def __init__(self, rank: int, size: int, timeout: timedelta, stock: Stock) -> None:
        self.alone = size == 1
        self.progress = Progress()
        self._observer = current_observer()
        self.books = {loop: Book(loop, self.progress, stock, self._observer) for loop in LOOPS}
        self.book: Book | None = None
        """That of the innermost running loop."""
        self._rank, self._size, self._timeout = rank, size, timeout
        self._registry = Registry(rank, self.books)
        self._channel: Channel | None = None
        self._meetings: Meetings | None = None
        self._reads: Reads | None = None
        self._thread = threading.current_thread()

    @contextmanager
    def running(self, book: Book) -> Iterator[None]:
        """Around a loop."""
        outer, self.book = self.book, book
        try:
            self.connect()
            self.progress.begin_lockstep()
            yield
        except BaseException as error:
            if outer is None:
                self.disconnect(error)
            raise
        else:
            if outer is None and book.loop != "fit_validation":  # The sanity check's connection serves the fit.
                self.disconnect(None)
        finally:
            self.book = outer

    def connect(self) -> None:
        if self.alone:
            return
        if self._channel is None:
            self._channel = Channel(self._rank, self._size, self._timeout, self.progress, self._observer)
            self._meetings = Meetings(self._channel, self._registry, self.progress, self.books["fit"])
            self._reads = Reads(self._channel, self.progress, self.books)
            self._channel.connect()
        self._channel.mailbox.start()

    def disconnect(self, error: BaseException | None) -> None:
        channel, self._channel, self._meetings, self._reads = self._channel, None, None, None
        if channel is not None and error is not None:
            channel.fail(error)
        elif channel is not None:
            channel.close()

    def stop_answering(self) -> None:
        """Nothing more can be logged. The store lives in rank 0, which may exit before this rank's loop ends."""
        if self._channel is not None:
            self._channel.mailbox.stop()

    def group_of(self, process_group: Any) -> tuple[int, ...] | None:
        """The ranks that share a key, or None if that is this rank alone."""
        if self.alone:
            return None
        if process_group is None or process_group is torch.distributed.group.WORLD:
            return EVERYONE
        ranks = torch_internals.group_ranks(process_group)
        if ranks is None or len(ranks) == 1:
            return None
        return EVERYONE if len(ranks) == self._size else ranks

    def declare(self, book: Book, declaration: Declaration, device: torch.device) -> Entry:
        """The entry for a key that this rank logs for the first time. Another rank may have logged it already."""
        entry = book.entries.get(declaration.key)
        if entry is None or entry.rule != declaration.rule:
            entry = Entry(declaration)
            book.add(entry)
        entry.declare(declaration)
        entry.device = device
        if not self.alone:
            self._registry.announce(declaration)
        return entry

    def meet(self, point: Point, book: Book, votes: int = 0) -> Outcome:
        outcome = Outcome(point, 0, {}) if self._meetings is None else self._meetings.attend(point, book, votes)
        if not self.alone and point in (Point.END_OF_TRAINING_BATCHES, Point.END_OF_EVALUATION_BATCHES):
            book.remember_metric_states()
        if point >= Point.END_OF_TRAINING_BATCHES:
            final = book.is_final = point is Point.END_OF_THE_EPOCH
            book.compute_local_metrics(entry for entry in book.local_metrics() if final or entry.has_data())
        return outcome

    def settle(self, book: Book, view: str, on_step: bool, ended: bool) -> list[int | None]:
        """Before a read of `view`: get the global value of whatever this rank has logged for it since the last meeting.

        With `ended`, that includes the epoch values of dataloaders that have ended. Returns those dataloaders.
        """
        if self._reads is None or book.is_final or not (book.pending or book.metrics):
            return []
        if threading.current_thread() is not self._thread:
            return []
        if view == "pbar" and any(site.is_progress_bar for site in self.progress.sites):
            return []
        steps, epochs = [], []
        for entry in book.pending:
            if not entry.unread or not _appears_in(entry, view):
                continue
            if entry.closed and entry.key.dataloader is not None:
                if entry.on_epoch and ended:
                    epochs.append(entry)
            elif entry.key.dataloader != book.dataloader:
                continue
            elif on_step:
                if entry.steps and (book.training or view != "callback"):
                    steps.append(entry)
            elif entry.on_epoch and not book.in_batches:
                epochs.append(entry)
        if not on_step:
            epochs += [entry for entry in book.metrics if not entry.unread and _needs_computing(entry, view)]
        if steps or epochs:
            self._reads.settle(book, steps, epochs)
        return list(dict.fromkeys(entry.key.dataloader for entry in epochs if entry.key.dataloader is not None))


def _appears_in(entry: Entry, view: str) -> bool:
    return view == "callback" or (entry.display.logger if view == "log" else entry.display.prog_bar)


def _needs_computing(entry: Entry, view: str) -> bool:
    """Whether a shared metric has been updated here since it was last computed or read."""
    if not entry.shared or entry.metric is None or entry.key.dataloader is not None or not _appears_in(entry, view):
        return False
    if entry.read_at is not None and entry.read_at.matches(entry.metric):
        return False
    if entry.fingerprint is None:
        return entry.logged_here and metric_objects.was_updated(entry.metric)
    return entry.is_stale()
