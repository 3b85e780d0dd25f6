"""The rows of one evaluation run.

Ranks may run different numbers of evaluation batches, so they do not meet until the batches are over. Until then
this keeps the local part of each row that Lightning would have written.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .book import Book
from .meetings import EvaluationSteps

Row = dict[str, Any]


class EvaluationRows:
    def __init__(self, book: Book) -> None:
        self.batches_over = False
        self.batches: dict[int | None, int] = {}
        """How many batches this rank has begun, by dataloader."""
        self.results: list[tuple[int | None, Row]] = []
        """What `validate` and `test` return: a row for each dataloader."""
        self._book = book
        self._step_rows: dict[int | None, dict[int, Row]] = {}

    def begin_batch(self, dataloader: int | None) -> int:
        index = self.batches.get(dataloader, 0)
        self.batches[dataloader] = index + 1
        return index

    def keep_step_row(self, row: Row) -> None:
        if row:
            self._step_rows.setdefault(self._book.dataloader, {})[self._book.batch_index] = row

    def step_rows(self, steps: EvaluationSteps) -> Iterator[tuple[int | None, int, Row]]:
        """Each dataloader, batch and logger row. As in Lightning, a row repeats the last value of a key it lacks."""
        book = self._book
        for dataloader in sorted({*steps, *self._step_rows}, key=_position):
            shared, local = steps.get(dataloader, {}), self._step_rows.get(dataloader, {})
            latest: Row = {}
            for batch in range(max([self.batches.get(dataloader, 0), *(batch + 1 for batch in shared)])):
                values = shared.get(batch, [])
                book.show_steps(values)
                book.report_steps((entry for entry, _, _ in values), batch)
                latest.update((entry.step_name, entry.step_shown) for entry, _, _ in values if entry.display.logger)
                yield dataloader, batch, {**local.get(batch, {}), **latest}

    def complete_results(self) -> None:
        """Add the dataloaders that were empty here but not on other ranks."""
        seen = {dataloader for dataloader, _ in self.results}
        shown = {
            entry.key.dataloader
            for entry in self._book.entries.values()
            if entry.epoch_shown is not None and entry.key.dataloader is not None
        }
        if 0 in shown or (shown and not self.batches):  # Lightning puts in a row for an empty first dataloader.
            self.results = [result for result in self.results if result[0] is not None]
        self.results += [(dataloader, {}) for dataloader in shown - seen]
        self.results.sort(key=lambda result: _position(result[0]))


def _position(dataloader: int | None) -> int:
    return -1 if dataloader is None else dataloader
