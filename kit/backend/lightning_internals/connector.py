"""A logger connector that tells a `LoopFollower` of the loops' calls."""

from __future__ import annotations

from typing import Any

from ..evaluation import Row
from ..meetings import MeetingPoint
from ..views import ViewName
from .follower import LoopFollower


def following_connector(stock_class: Any, follower: LoopFollower) -> type:
    """A subclass of the logger connector for one Trainer."""
    session = follower.session

    def settled(name: str, view: ViewName) -> property:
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
            if session.keys is not None:
                follower.batch_begins(session.keys)

        def on_batch_end(self) -> None:
            if session.keys is not None:
                follower.batch_ends(session.keys)
            super().on_batch_end()

        def update_eval_step_metrics(self, step: int) -> None:
            if session.alone or follower.rows is None:
                super().update_eval_step_metrics(step)
            elif self.trainer.loggers:
                follower.rows.keep_step_row(step, self.metrics["log"])

        def epoch_end_reached(self) -> None:
            super().epoch_end_reached()
            if session.keys is not None and session.keys.training:
                session.keys.in_batches = False
                session.meet(MeetingPoint.END_OF_TRAINING_BATCHES, session.keys)

        def update_eval_epoch_metrics(self) -> Row:
            row = dict(super().update_eval_epoch_metrics())
            if session.keys is not None and follower.rows is not None and not follower.rows.batches_over:
                follower.dataloader_ends(session.keys, row)
            return row

        def _evaluation_epoch_end(self) -> None:
            super()._evaluation_epoch_end()
            if session.keys is not None:
                session.keys.in_batches = False
                result = session.meet(MeetingPoint.END_OF_EVALUATION_BATCHES, session.keys)
                follower.evaluation_batches_end(session.keys, result.evaluation_steps)

        def on_epoch_end(self) -> None:
            if session.keys is not None:
                session.meet(MeetingPoint.END_OF_THE_EPOCH, session.keys)
                follower.epoch_ends(session.keys)
            super().on_epoch_end()

    return FollowingConnector
