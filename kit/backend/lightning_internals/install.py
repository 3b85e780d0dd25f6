"""Puts the backend into one Trainer for the length of one call, and takes it out again. No class is changed.

Each part that is put in pickles as the part that it replaces. A spawned data loader worker can get a copy of the
Trainer through its DataModule, and that copy is a stock one.
"""

from __future__ import annotations

from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from ..book import Book
from ..session import Session
from .connector import FollowedHook, Follower, following_connector
from .results import Results, shortcut_log
from .stock import StockLightning

# Kept on the Trainer's connector, where a second callback finds it even if it comes from another copy of this code.
_UNINSTALL = "uninstall_safe_logging"
_SAVES_AT_EPOCH_END = "_should_save_on_train_epoch_end"
_TORCH_TIMEOUT = timedelta(minutes=30)


def install(trainer: Any) -> None:
    connector = trainer._logger_connector
    if hasattr(connector, _UNINSTALL):
        return
    stock = StockLightning(trainer)
    timeout = getattr(trainer.strategy, "_timeout", None)
    session = Session(trainer.global_rank, trainer.world_size, timeout or _TORCH_TIMEOUT, stock)
    epoch_loop = trainer.fit_loop.epoch_loop
    loops = {
        "fit": trainer.fit_loop,
        "fit_validation": epoch_loop.val_loop,
        "validate": trainer.validate_loop,
        "test": trainer.test_loop,
    }
    follower = Follower(trainer, session, stock, loops)
    with ExitStack() as undo:
        results: dict[Book, Results] = {}
        for name, loop in loops.items():
            book, owner = session.books[name], epoch_loop if name == "fit" else loop
            results[book] = owner._results = Results(book, session, stock, owner._results)
            undo.callback(_hand_back, owner)
            _wrap(undo, loop, "run", follower.run_loop, book)
        _wrap(undo, trainer.profiler, "profile", _profile, follower)
        if stock.validation_period() is not None and not session.alone:
            _wrap(undo, epoch_loop, "_should_check_val_fx", follower.should_validate)
        if getattr(trainer, "val_check_interval", 1.0) != 1.0 and not session.alone:
            for checkpoint in trainer.checkpoint_callbacks:
                if hasattr(checkpoint, _SAVES_AT_EPOCH_END):
                    _wrap(undo, checkpoint, _SAVES_AT_EPOCH_END, follower.saves_at_epoch_end, checkpoint)
        _shorten_log(undo, trainer, session, results, stock)
        undo.callback(setattr, connector, "__class__", type(connector))
        connector.__class__ = following_connector(type(connector), follower)
        setattr(type(connector), _UNINSTALL, staticmethod(partial(_uninstall, session, undo.pop_all())))


def uninstall(trainer: Any, error: BaseException | None = None) -> None:
    if hasattr(trainer._logger_connector, _UNINSTALL):
        getattr(trainer._logger_connector, _UNINSTALL)(error)


def _uninstall(session: Session, undo: ExitStack, error: BaseException | None) -> None:
    if session.book is None:  # Otherwise this is the end of a Trainer call made from a hook of another.
        session.disconnect(error)
        undo.close()


def _hand_back(owner: Any) -> None:
    owner._results = owner._results.hand_back()


def _override(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


class _Wrapper(partial):
    stands_for: tuple[Any, str]

    def __reduce__(self) -> Any:
        return getattr, self.stands_for


def _wrap(undo: ExitStack, owner: Any, name: str, wrapper: Any, *args: Any) -> None:
    """Route one object's method through `wrapper(*args, method, ...)`."""
    wrapped = _Wrapper(wrapper, *args, getattr(owner, name))
    wrapped.stands_for = (owner, name)
    _override(undo, owner, name, wrapped)


def _profile(follower: Follower, profile: Any, action_name: str) -> Any:
    site = follower.site(action_name)
    return profile(action_name) if site is None else FollowedHook(follower, site, profile(action_name))


def _shorten_log(
    undo: ExitStack, trainer: Any, session: Session, results: dict[Book, Results], stock: StockLightning
) -> None:
    module = trainer.lightning_module
    if type(module).log is not stock.root.LightningModule.log or "log" in vars(module):
        return  # The user's own `log` must see every call.
    checked, short = module.log, shortcut_log(module, session, results, stock)
    _override(undo, module, "log", short)
    for callback in trainer.callbacks:
        if getattr(callback, "log", None) == checked:
            _override(undo, callback, "log", short)
