"""The two ways from `self.log` to a book: through Lightning's checks, and past them for a call seen before."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .. import metric_objects
from ..book import Book, Views
from ..entries import Declaration, Display, Entry, Key, Rule
from ..errors import SafeLoggingError
from ..session import Session
from ..torch_internals import never_compiled
from .stock import StockLightning

_FLOATS = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})


def _keep_local(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _on_book(name: str) -> property:
    return property(lambda self: getattr(self.book, name), lambda self, value: setattr(self.book, name, value))


class Results:
    """Stands in for a loop's `_ResultCollection`."""

    batch = _on_book("batch")
    batch_size = _on_book("batch_size")
    dataloader_idx = _on_book("dataloader")

    def __init__(self, book: Book, session: Session, stock: StockLightning, replaced: Any) -> None:
        self.book = book
        self.training = book.training
        self.last_logged: Entry | None = None
        self._session = session
        self._replaced = replaced
        # Each new kind of call is first made on a real collection, so that its errors and warnings are Lightning's.
        self._checker = stock.new_collection(book.training)
        self._accepted: dict[Key, tuple[dict[str, Any], Entry]] = {}

    @never_compiled
    def log(self, fx: str, name: str, value: Any, batch_size: Any = None, **options: Any) -> None:
        book = self.book
        if not isinstance(value, (Tensor, Metric)):
            raise SafeLoggingError(
                f"SafeLogging cannot log the {type(value).__name__} under {name!r}. Pass it to `self.log_dict`."
            )
        bare = book.dataloader is not None and not options["add_dataloader_idx"]
        key = Key(book.loop, fx, name, book.dataloader, bare)
        options["sync_dist_fn"] = _keep_local
        accepted, entry = self._accepted.get(key, (None, None))
        is_integer = isinstance(value, Tensor) and not value.is_floating_point()
        if entry is None or options != accepted or (is_integer and not entry.takes_integers):
            self._checker.dataloader_idx = book.dataloader
            # It copies its arguments, which a process group does not allow.
            self._checker.log(
                fx, name, value, **{**options, "batch_size": 1, "sync_dist_group": id(options["sync_dist_group"])}
            )
            if entry is None:
                entry = self._declare(key, value, options)
                self._accepted[key] = (options, entry)
            entry.takes_integers |= is_integer
        if isinstance(value, Metric) != (entry.reduce == "metric"):
            raise SafeLoggingError(f"The key {key} was logged both as a Metric and as a number. Use two names.")
        if isinstance(value, Metric):
            book.record_metric(entry, value, batch_size)
        else:
            book.record_tensor(entry, value.real if value.is_complex() else value, batch_size)
        self.last_logged = entry

    def _declare(self, key: Key, value: Tensor | Metric, options: dict[str, Any]) -> Entry:
        reduce_fx, on_epoch = options["reduce_fx"], bool(options["on_epoch"])
        reduce = (reduce_fx if isinstance(reduce_fx, str) else reduce_fx.__name__).lower().replace("avg", "mean")
        synced = bool(options["sync_dist"] and not options["rank_zero_only"])
        if not isinstance(value, Metric):
            group = self._session.group_of(options["sync_dist_group"]) if synced else None
        elif on_epoch and not self._session.alone and metric_objects.syncs_on_compute(value):
            group = self._session.group_of(metric_objects.process_group(value))
        else:
            group = None
        rule = Rule("metric" if isinstance(value, Metric) else reduce, bool(options["on_step"]), on_epoch, group)
        display = Display(bool(options["prog_bar"]), bool(options["logger"]), bool(options["add_dataloader_idx"]))
        declaration = Declaration(key, rule, display, options["metric_attribute"])
        entry = self._session.declare(self.book, declaration, value.device)
        entry.observed = (key.dataloader if display.suffixed else None, synced, options["sync_dist_group"], reduce)
        entry.asked_to_sync = bool(options["sync_dist"])
        entry.keeps_graph = bool(options["enable_graph"])
        return entry

    def metrics(self, on_step: bool) -> Views:
        return self.book.views(on_step, self.book.dataloader)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        # With `fx`, Lightning means to drop a hook's values of the last epoch, which are gone already. In an epoch's
        # first batch it also drops new ones, whenever two hooks take turns.
        if fx is None:
            self._replaced.reset()
            self.book.reset()

    def hand_back(self) -> Any:
        """The loop's own collection. It takes over any metric that an exception left, for the next run to reset."""
        interrupted = {id(entry.metric) for entry in self.book.metrics if entry.logged_here}
        for key, item in self._checker.items():
            if id(getattr(item, "value", None)) in interrupted:
                item.has_reset = True
                self._replaced[key] = item
        return self._replaced

    def __reduce__(self) -> Any:
        return type(self._replaced), (self.training,)

    def to(self, *_: Any, **__: Any) -> Results:
        return self

    def cpu(self) -> Results:
        return self


def shortcut_log(module: Any, session: Session, results: dict[Book, Results], stock: StockLightning) -> Callable:
    """A `log` method for one module. A call like one that Lightning has accepted goes straight to the book."""
    checked_log, attached = type(module).log, module._trainer
    seen: dict[Book | None, dict[tuple[Any, ...], tuple[tuple[Any, ...], Entry]]] = {book: {} for book in results}
    seen[None] = {}

    def log(
        self: Any,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = True if stock.is_legacy else None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        # A deep copy of the module gets this function too, and a hook may lend the module to another Trainer.
        book = session.book if self is module and self._trainer is attached else None
        dataloader = None if book is None else book.dataloader
        call = (self._current_fx_name, name, dataloader, add_dataloader_idx, batch_size is None)
        options = (prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group)
        options += (metric_attribute, rank_zero_only)  # type: ignore[assignment]
        known = seen[book].get(call) if isinstance(name, str) else None
        if book is not None and known is not None and known[0] == options:
            entry = known[1]
            if entry.metric is not None:
                if value is entry.metric:
                    return book.record_metric(entry, value, batch_size)
            elif isinstance(value, Tensor):
                if value.numel() == 1 and (value.dtype in _FLOATS or (entry.takes_integers and not value.is_complex())):
                    return book.record_tensor(entry, value, batch_size)
            elif type(value) is float or isinstance(value, numbers.Real):
                return book.record_number(entry, float(value), batch_size)
        if book is not None:
            results[book].last_logged = None
        checked_log(
            self,
            name,
            value,
            prog_bar=prog_bar,
            logger=logger,
            on_step=on_step,
            on_epoch=on_epoch,
            reduce_fx=reduce_fx,
            enable_graph=enable_graph,
            sync_dist=sync_dist,
            sync_dist_group=sync_dist_group,
            add_dataloader_idx=add_dataloader_idx,
            batch_size=batch_size,
            metric_attribute=metric_attribute,
            rank_zero_only=rank_zero_only,
        )
        if book is not None and (logged := results[book].last_logged) is not None:
            seen[book][call] = (options, logged)
        return None

    # A bound method pickles as a look-up of its name, so a module saved whole loads with Lightning's own `log`.
    return MethodType(never_compiled(log), module)
