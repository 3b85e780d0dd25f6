"""Follows Lightning's loops through the calls that they make to the logger connector and to the profiler."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..book import Book, Views
from ..evaluation import EvaluationRows, Row
from ..meetings import EvaluationSteps, Point
from ..progress import Site
from ..session import Session
from .stock import StockLightning

_LAST_HOOKS = {"fit": "on_train_end", "validate": "on_validation_end", "test": "on_test_end"}
# What one rank can ask of all at a training step's meeting.
_MAY_LOG_AT_BATCH_END, _TIME_TO_VALIDATE = 1, 2


class Follower:
    def __init__(self, trainer: Any, session: Session, stock: StockLightning, loops: dict[str, Any]) -> None:
        self.session = session
        self.rows: EvaluationRows | None = None
        self._trainer = trainer
        self._connector = trainer._logger_connector
        self._stock = stock
        self._loops = loops
        self._sites: dict[str, Site | None] = {}
        self._step_is_open = False
        self._batch_end_vote = 0
        self._votes = 0
        self._only_others_validate = False

    def run_loop(self, book: Book, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer_rows, self.rows = self.rows, None if book.training else EvaluationRows(book)
        try:
            with self.session.running(book):
                if book.loop == "fit_validation":
                    self._only_others_validate = False
                results = run(*args, **kwargs)
                if self.rows is not None and not self.rows.batches_over and not self.session.alone:
                    return self._attend_skipped_evaluation(book) or results
                return results
        finally:
            self.rows = outer_rows

    # Hooks

    def site(self, action: str) -> Site | None:
        """The hook that a profiler action stands for, if any."""
        if action not in self._sites:
            site = None
            if action.startswith(("[Callback]", "[LightningModule]", "[Strategy]")):
                owner, hook = action.rsplit(".", 1)
                bars = filter(self._stock.is_progress_bar, self._trainer.callbacks)
                is_bar = any(owner == f"[Callback]{bar.state_key}" for bar in bars)
                if not self.session.alone or hook.endswith("epoch_end"):  # Alone, nobody asks where this rank is.
                    site = Site(action, hook, not action.startswith("[Callback]"), is_bar)
            self._sites[action] = site
        return self._sites[action]

    def hook_begins(self, site: Site) -> None:
        session, book = self.session, self.session.book
        if book is None:
            if (
                site.hook == "on_sanity_check_start"
            ):  # From here on, a rank that raises must be able to tell the others.
                session.connect()
        elif site.hook == "on_train_batch_end":
            if self._step_is_open:
                self._step_is_open = False
                votes = self._batch_end_vote | (_TIME_TO_VALIDATE if self._stock.is_time_to_validate() else 0)
                self._votes = session.meet(Point.BEFORE_ON_TRAIN_BATCH_END, book, votes).votes
        elif site.is_last and site.hook.endswith("epoch_end"):
            session.meet(Point.BEFORE_THE_MODULES_EPOCH_END_HOOK, book)
        elif site.hook == _LAST_HOOKS.get(book.loop) and not session.progress.sites:
            session.stop_answering()
        session.progress.enter(site)

    def hook_ends(self, site: Site, raised: bool) -> None:
        session = self.session
        if raised:  # Other ranks must not take this for a hook that ended without their key.
            session.progress.abandon()
            return
        session.progress.leave()
        if not site.is_last or session.book is None:
            return
        if site.hook == "on_before_backward":
            session.progress.backwards += bool(getattr(self._trainer.model, "require_backward_grad_sync", False))
        elif site.hook.endswith("epoch_end"):
            session.meet(Point.AFTER_THE_MODULES_EPOCH_END_HOOK, session.book)

    # Batches

    def batch_begins(self, book: Book) -> None:
        if self.rows is not None:
            book.begin_batch(self.rows.begin_batch(book.dataloader))
            self.session.progress.begin_evaluation_batch(book.dataloader, book.batch_index)
            return
        if not book.in_batches:
            self._batch_end_vote = _MAY_LOG_AT_BATCH_END if self._stock.may_log_in("on_train_batch_end") else 0
        book.begin_batch(self._trainer.fit_loop.epoch_loop.batch_idx)
        self.session.progress.begin_lockstep()
        self._step_is_open = True

    def batch_ends(self, book: Book) -> None:
        if book.training and self._votes & _MAY_LOG_AT_BATCH_END:
            self.session.meet(Point.AFTER_ON_TRAIN_BATCH_END, book)
        book.end_batch()

    # Evaluation

    def should_validate(self, decide: Callable[..., bool], *args: Any) -> bool:
        """Each rank goes by its own clock in Lightning, but ranks that validate after different steps cannot meet."""
        trainer, period = self._trainer, self._stock.validation_period()
        trainer._val_check_time_interval = 0 if self._votes & _TIME_TO_VALIDATE else math.inf
        try:
            return decide(*args)
        finally:
            trainer._val_check_time_interval = period

    def saves_at_epoch_end(self, checkpoint: Any, decide: Callable[..., bool], *args: Any) -> bool:
        """A rank with no validation batches would save at the epoch's end, and the others after validation."""
        return not (self._only_others_validate and checkpoint._save_on_train_epoch_end is None) and decide(*args)

    def dataloader_ends(self, book: Book, row: Row) -> None:
        assert self.rows is not None
        book.close_dataloader()
        self.rows.results.append((book.dataloader, row))

    def evaluation_batches_end(self, book: Book, steps: EvaluationSteps) -> None:
        """The ranks have met: write the rows that had to wait, and fill in each dataloader's results."""
        assert self.rows is not None
        rows, loop, sanity = self.rows, self._loops[book.loop], self._trainer.sanity_checking
        rows.batches_over = True
        if self.session.alone:
            return
        next_steps = self._stock.logged_evaluation_steps(loop)
        first_steps: dict[int, int] = {}
        for dataloader, batch, row in rows.step_rows(steps):
            if row and not sanity:
                index = dataloader or 0
                first = first_steps.setdefault(index, next_steps[index] - rows.batches.get(dataloader, 0))
                self._connector.log_metrics(row, step=first + batch)
                # Another rank may have more batches, and the next run must not reuse their step numbers.
                next_steps[index] = max(next_steps[index], first + batch + 1)
        for dataloader in steps:
            self.publish(book.views(True, dataloader))
        if not sanity:
            rows.complete_results()
            for dataloader, row in rows.results:
                views = book.views(False, dataloader)
                self.publish(views)
                row.update(views["log"])
            loop._logged_outputs = [row for _, row in rows.results]

    def epoch_ends(self, book: Book) -> None:
        """After the last meeting of an epoch."""
        if self.rows is not None and not self.session.alone and not self._trainer.sanity_checking:
            for dataloader, row in self.rows.results:
                if dataloader is not None:  # A metric that was empty on every rank is only computed now.
                    views = book.views(False, dataloader)
                    self.publish(views)
                    row.update(views["log"])
        book.report_epoch()

    def _attend_skipped_evaluation(self, book: Book) -> list[Row]:
        """Lightning skips the loop, hooks and all, on a rank with no batches. That rank still gets the values."""
        trainer, connector, loop = self._trainer, self._connector, self._loops[book.loop]
        outcome = self.session.meet(Point.WHEREVER_THE_OTHERS_ARE, book)
        if outcome.point is Point.WHEREVER_THE_OTHERS_ARE:
            return []
        self._only_others_validate = book.loop == "fit_validation"
        connector.epoch_end_reached()
        self.evaluation_batches_end(book, outcome.evaluation_steps)
        while outcome.point is not Point.END_OF_THE_EPOCH:
            outcome = self.session.meet(Point.WHEREVER_THE_OTHERS_ARE, book)
        self.epoch_ends(book)
        views = book.views(False, None)
        self.publish(views)
        results = [{**row, **views["log"]} for row in loop._logged_outputs] or [dict(views["log"])]
        loop._logged_outputs = []
        connector.log_eval_end_metrics({name: value for row in results for name, value in row.items()})
        # These issue collectives, which the other ranks are about to wait in.
        monitors = (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks)
        for callback in trainer.callbacks:
            if book.loop == "fit_validation" and any(callback is monitor for monitor in monitors):
                callback.on_validation_end(trainer, trainer.lightning_module)
        connector.reset_results()
        self._stock.restart_validation_clock()
        return results if any(results) else []

    # Reads

    def publish(self, views: Views) -> None:
        self._connector._callback_metrics.update(views["callback"])
        self._connector._logged_metrics.update(views["log"])
        self._connector._progress_bar_metrics.update(views["pbar"])

    def settle(self, view: str) -> None:
        book, connector = self.session.book, self._connector
        if book is None or self.session.alone:
            return
        on_step = not connector._epoch_end_reached if self._stock.is_legacy else connector._first_loop_iter is not None
        for dataloader in self.session.settle(book, view, on_step, ended=not self._trainer.sanity_checking):
            self.publish(book.views(False, dataloader))


class FollowedHook:
    """Wraps the context that the profiler puts around one hook."""

    __slots__ = ("_follower", "_profiled", "_site")

    def __init__(self, follower: Follower, site: Site, profiled: Any) -> None:
        self._follower, self._site, self._profiled = follower, site, profiled

    def __enter__(self) -> Any:
        self._follower.hook_begins(self._site)
        return self._profiled.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        handled = self._profiled.__exit__(kind, error, traceback)
        self._follower.hook_ends(self._site, raised=kind is not None and not issubclass(kind, StopIteration))
        return handled


def following_connector(stock_class: Any, follower: Follower) -> type:
    """A subclass of the logger connector for one Trainer."""
    session = follower.session

    def settled(name: str, view: str) -> property:
        stock_read = getattr(stock_class, name).fget

        def read(self: Any) -> Any:
            follower.settle(view)
            return stock_read(self)

        return property(read)

    class FollowingConnector(stock_class):
        callback_metrics = settled("callback_metrics", "callback")
        logged_metrics = settled("logged_metrics", "log")
        progress_bar_metrics = settled("progress_bar_metrics", "pbar")

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (stock_class,), vars(self)

        def on_batch_start(self, *args: Any, **kwargs: Any) -> None:
            super().on_batch_start(*args, **kwargs)
            if session.book is not None:
                follower.batch_begins(session.book)

        def on_batch_end(self) -> None:
            if session.book is not None:
                follower.batch_ends(session.book)
            super().on_batch_end()

        def update_eval_step_metrics(self, step: int) -> None:
            if session.alone or follower.rows is None:
                super().update_eval_step_metrics(step)
            elif self.trainer.loggers:
                follower.rows.keep_step_row(self.metrics["log"])

        def epoch_end_reached(self) -> None:
            super().epoch_end_reached()
            if session.book is not None and session.book.training:
                session.book.in_batches = False
                session.meet(Point.END_OF_TRAINING_BATCHES, session.book)

        def update_eval_epoch_metrics(self) -> Row:
            row = dict(super().update_eval_epoch_metrics())
            if session.book is not None and follower.rows is not None and not follower.rows.batches_over:
                follower.dataloader_ends(session.book, row)
            return row

        def _evaluation_epoch_end(self) -> None:
            super()._evaluation_epoch_end()
            if session.book is not None:
                session.book.in_batches = False
                outcome = session.meet(Point.END_OF_EVALUATION_BATCHES, session.book)
                follower.evaluation_batches_end(session.book, outcome.evaluation_steps)

        def on_epoch_end(self) -> None:
            if session.book is not None:
                session.meet(Point.END_OF_THE_EPOCH, session.book)
                follower.epoch_ends(session.book)
            super().on_epoch_end()

    return FollowingConnector
