"""On programs that stock Lightning gets right, everything that a user can see is the same with the backend."""

import csv
import itertools
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks, run_ranks

STEP_HOOKS = [
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    *(f"on_{stage}_batch_{end}" for stage in ("validation", "test") for end in ("start", "end")),
]
EPOCH_HOOKS = [
    f"on_{stage}_{end}" for stage in ("train", "validation", "test") for end in ("start", "epoch_start", "epoch_end")
]
QUIET_HOOKS = ["on_validation_end", "on_test_end", "on_train_end"]
VALUES = {
    "float": float,
    "int": int,
    "long": lambda number: torch.tensor(int(number)),
    "bf16": lambda number: torch.tensor(number, dtype=torch.bfloat16),
    "f64": lambda number: torch.tensor(number, dtype=torch.float64),
    "unsqueezed": lambda number: torch.tensor([number]),
}
if toys.LEGACY:  # It keeps the shape and the dtype of what it is given.
    VALUES = {"float": float}


def described(metrics):
    return {
        name: (float(value), str(getattr(value, "dtype", type(value))), getattr(value, "ndim", None))
        for name, value in metrics.items()
    }


def views(trainer):
    return [
        described(view) for view in (trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics)
    ]


class EveryHook(pl.Callback):
    def __init__(self, reads):
        self.calls, self.reads, self.seen = 0, reads, []

    def visit(self, hook, trainer):
        self.calls += 1
        value = 0.37 * self.calls + trainer.global_rank
        if hook in STEP_HOOKS:
            self.log(f"{hook}/both", value, on_step=True, on_epoch=True, sync_dist=True, batch_size=2)
        # Lightning 1.7 repeats the values of on_train_start in every epoch.
        if hook not in QUIET_HOOKS and not (toys.LEGACY and hook == "on_train_start"):
            self.log(hook, value, sync_dist=True, prog_bar=True, batch_size=2)
            self.log(f"{hook}/local", value, batch_size=2)
        if self.reads:
            self.seen.append((hook, views(trainer)))


for _hook in STEP_HOOKS + EPOCH_HOOKS + QUIET_HOOKS:
    setattr(EveryHook, _hook, lambda self, trainer, *_, hook=_hook: self.visit(hook, trainer))


class EveryOption(toys.Toy):
    def __init__(self, manual=False, wide=False):
        super().__init__()
        self.automatic_optimization = not manual
        self.wide = wide
        self.errors = torch.nn.ModuleList(torchmetrics.MeanAbsoluteError() for _ in range(3))
        self.scores = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()])

    def log_all(self, prefix, batch_idx, error):
        number = 1.1 + 3 * self.global_rank + 0.7 * batch_idx + self.current_epoch
        both = {"on_step": True, "on_epoch": True, "sync_dist": True}
        if self.wide:
            levels = [(True, False), (False, True), (True, True)]
            for reduce, (step, epoch), sync in itertools.product(
                ["mean", "SUM", torch.min, max], levels, (True, False)
            ):
                name = f"{prefix}/{getattr(reduce, '__name__', reduce)}-{step}-{epoch}-{sync}"
                self.log(name, number, on_step=step, on_epoch=epoch, reduce_fx=reduce, sync_dist=sync)
            for kind, make in VALUES.items():
                self.log(f"{prefix}/{kind}", make(number), **both)
            self.log(f"{prefix}/nan", float("nan") if self.global_rank == batch_idx == 0 else number, **both)
            self.log(f"{prefix}/graph", self.net.weight.sum(), enable_graph=True, **both)
            self.log(f"{prefix}/hidden", number, logger=False, prog_bar=True, **both)
            if self.global_rank == 0:
                self.log(f"{prefix}/zero", number, rank_zero_only=True, **both)
        self.log_dict({f"{prefix}/a": number, f"{prefix}/b": -number}, batch_size=1 + batch_idx, **both)
        if batch_idx == 1:
            self.log(f"{prefix}/once", number, **both)
        error(torch.tensor([number]), torch.zeros(1))
        self.log(f"{prefix}/error", error, on_step=True, on_epoch=True)

    def training_step(self, batch, batch_idx):
        self.log_all("train", batch_idx, self.errors[0])
        loss = super().training_step(batch, batch_idx)
        self.scores(loss.detach().reshape(1), torch.zeros(1))
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_all("val", batch_idx, self.errors[1 + dataloader_idx])
        self.log(f"plain_{dataloader_idx}", 1.0 + self.global_rank, add_dataloader_idx=False, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if not self.automatic_optimization:
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "train/a"}}


def everything_seen(fixed, reads=False, loaders=1, model=None, again=None, callbacks=list, **options):
    model, logger, hooks = EveryOption(**(model or {})), toys.Rows(), EveryHook(reads)
    options = {"max_epochs": 2, "num_sanity_val_steps": 1, **options}
    trainer = toys.trainer(fixed, [hooks, *callbacks()], logger=logger, **options)
    held_out = [toys.batches(2 + index) for index in range(loaders)]
    trainer.fit(model, toys.batches(3), held_out)
    after = [views(trainer)]
    if again == "resume":
        trainer.save_checkpoint(f"{fixed}.ckpt")
        trainer = toys.trainer(fixed, [hooks], logger=logger, max_epochs=3)
        trainer.fit(model, toys.batches(3), held_out, ckpt_path=f"{fixed}.ckpt")
    elif again == "fit":
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, toys.batches(3), held_out)
    elif again == "evaluate":
        after += [trainer.validate(model, held_out, verbose=False), trainer.test(model, held_out, verbose=False)]
    stopped = [trainer.current_epoch, [Path(saver.best_model_path).name for saver in trainer.checkpoint_callbacks]]
    seen = {"rows": logger.rows, "reads": hooks.seen, "after": [*after, views(trainer)], "stopped": stopped}
    return seen, [parameter.tolist() for parameter in model.parameters()]


def monitors():
    return [
        ModelCheckpoint(monitor="val/b", filename="{epoch}", save_top_k=1, dirpath=f"ckpt{next(_FOLDERS)}"),
        EarlyStopping("val/error", patience=1),
        LearningRateMonitor("step"),
    ]


_FOLDERS = itertools.count()
PROGRAMS = {
    "every option": {"model": {"wide": True}, "max_epochs": 1},
    "reads in every hook": {"reads": True, "again": "evaluate", "max_epochs": 1},
    "two dataloaders": {"loaders": 2, "again": "evaluate", "max_epochs": 1},
    "two dataloaders, read in every hook": {"loaders": 2, "reads": True, "max_epochs": 1},
    "val_check_interval": {"val_check_interval": 2, "log_every_n_steps": 2},
    # In both of these, Lightning 1.7 carries values over into the second epoch.
    "accumulation": {"accumulate_grad_batches": 2, "max_epochs": 1 if toys.LEGACY else 2},
    "manual optimization": {"model": {"manual": True}, "reads": True, "max_epochs": 1 if toys.LEGACY else 2},
    "max_steps": {"max_steps": 4},
    "resume": {"again": "resume", "max_epochs": 1},
    "second fit": {"again": "fit", "max_epochs": 1},
    "monitors": {"callbacks": monitors, "max_epochs": 4, "num_sanity_val_steps": 0},
}


def stock_and_fixed(name):
    return [everything_seen(fixed, **PROGRAMS[name]) for fixed in (False, True)]


def assert_close(fixed, stock, where="seen"):
    if isinstance(stock, dict):
        assert sorted(fixed) == sorted(stock), where
        for name in stock:
            assert_close(fixed[name], stock[name], f"{where}[{name!r}]")
    elif isinstance(stock, (list, tuple)):
        assert len(fixed) == len(stock), where
        label = stock[0] if stock and isinstance(stock[0], str) else ""
        for index, pair in enumerate(zip(fixed, stock, strict=True)):
            assert_close(*pair, f"{where}[{index}]{label}")
    elif isinstance(stock, float):
        assert fixed == pytest.approx(stock, rel=2e-6, nan_ok=True), where
    else:
        assert fixed == stock, where


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_rows_reads_results_and_weights_match_stock(name, ranks):
    for (stock, stock_weights), (fixed, fixed_weights) in run_ranks(ranks, stock_and_fixed, name):
        assert stock["rows"]
        assert_close(fixed, stock)
        assert fixed_weights == stock_weights


class TakesIterator(toys.Toy):
    """Each step takes `per_step` batches, and logs before it knows whether there are any."""

    def __init__(self, per_step):
        super().__init__()
        self.per_step = per_step

    def take(self, stage, dataloader_iter):
        options = {"on_step": True, "on_epoch": True, "batch_size": 1}
        self.seen.append(stage)
        self.log(f"{stage}/steps", float(len(self.seen) + self.global_rank), sync_dist=True, **options)
        for _ in range(self.per_step):
            batch, batch_idx, dataloader_idx = next(dataloader_iter)
        self.log(f"{stage}/x", 10.0 * dataloader_idx + batch_idx + self.global_rank, sync_dist=True, **options)
        self.log(f"{stage}/local", float(batch_idx + self.global_rank), **options)
        return batch

    def training_step(self, dataloader_iter):
        return self.net(self.take("train", dataloader_iter)).sum()

    def validation_step(self, dataloader_iter):
        self.take("val", dataloader_iter)

    def test_step(self, dataloader_iter):
        self.take("test", dataloader_iter)


def rows_of_steps_that_take_an_iterator(per_step, make, lengths):
    seen = []
    for fixed in (False, True):
        model, logger, held_out = TakesIterator(per_step), toys.Rows(), [make(length) for length in lengths]
        trainer = toys.trainer(fixed, logger=logger, max_epochs=2)
        trainer.fit(model, make(3), held_out)
        results = [trainer.validate(model, held_out, verbose=False), trainer.test(model, held_out, verbose=False)]
        seen.append({"rows": logger.rows, "results": results})
    return seen


@toys.needs_lightning_2
@pytest.mark.parametrize(
    ("per_step", "make", "lengths"), [(1, toys.batches, [3, 2]), (1, toys.streamed, [2]), (2, toys.batches, [3, 1, 3])]
)
def test_steps_that_take_an_iterator_get_stocks_rows_and_step_numbers(per_step, make, lengths):
    for stock, fixed in run_ranks(2, rows_of_steps_that_take_an_iterator, per_step, make, lengths):
        assert len(stock["rows"]) > 10
        assert_close(fixed, stock)


def files_of_real_loggers():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    written = []
    for fixed in (False, True):
        loggers = [CSVLogger(f"csv{fixed}", version=0), TensorBoardLogger(f"board{fixed}", version=0)]
        toys.fit(EveryOption(), 3, toys.batches(2), fixed=fixed, logger=loggers, max_epochs=2)
        if toys.rank() == 0:
            with open(Path(loggers[0].log_dir) / "metrics.csv") as file:
                rows = [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]
            board = EventAccumulator(loggers[1].log_dir).Reload()
            scalars = {tag: [(at.step, at.value) for at in board.Scalars(tag)] for tag in board.Tags()["scalars"]}
            written.append({"csv": rows, "board": scalars})
    return written


def test_csv_and_tensorboard_files_match_stock():
    pytest.importorskip("tensorboard")
    stock, fixed = run_ranks(2, files_of_real_loggers)[0]
    assert [step for step, _ in stock["board"]["val/a_step"]] == [0, 1, 2, 3]
    assert_close(fixed, stock)


class ShownOnTheBar(TQDMProgressBar):
    def __init__(self):
        super().__init__()
        self.shown = []

    def get_metrics(self, trainer, pl_module):
        self.shown.append(super().get_metrics(trainer, pl_module).get("x"))
        return {}


def bar_values():
    bar = ShownOnTheBar()
    model = toys.Toy(
        training_step=lambda m: m.log("x", 2.0 * m.global_rank + m.batch_idx, prog_bar=True, sync_dist=True)
    )
    toys.fit(model, 3, callbacks=[bar], enable_progress_bar=True)
    return bar.shown


def test_the_progress_bar_shows_each_steps_global_value_in_that_step():
    assert run_ranks(2, bar_values)[0][:3] == [1.0, 2.0, 3.0]


MISUSES = {
    "nested": lambda m: m.log("x", {"a": {"b": 1}}),
    "text": lambda m: m.log("x", "high"),
    "none after a good call": lambda m: [m.log("x", 1.0), m.log("x", None)],
    "vector after a good call": lambda m: [m.log("x", 1.0), m.log("x", torch.ones(2))],
    "changed arguments": lambda m: [m.log("x", 1.0), m.log("x", 1.0), m.log("x", 1.0, prog_bar=True)],
    "changed reduction": lambda m: [m.log("x", 1.0, sync_dist=True), m.log("x", 1.0, sync_dist=True, reduce_fx="max")],
    "no level": lambda m: m.log("x", 1.0, on_step=False, on_epoch=False),
    "unknown reduction": lambda m: m.log("x", 1.0, reduce_fx="median"),
    "reserved suffix": lambda m: m.log("x/dataloader_idx_0", 1.0),
    "stray metric": lambda m: m.log("x", torchmetrics.SumMetric()),
    "metric that gives a dict": lambda m: [m.pair.update(1.0), m.log("x", m.pair, on_step=False, on_epoch=True)],
}


class Pair(torchmetrics.SumMetric):
    def compute(self):
        return {"a": 1, "b": 2}


def errors_of_misuses():
    errors = {}
    for (name, misuse), fixed in itertools.product(MISUSES.items(), (False, True)):
        model = toys.Toy(training_step=misuse)
        model.pair = Pair()
        errors.setdefault(name, []).append(toys.error_of(toys.fit, model, fixed=fixed))
    for fixed in (False, True):
        model = toys.Toy(on_train_epoch_end=lambda m: m.log("x", 1.0, on_step=True))
        errors.setdefault("step in an epoch hook", []).append(toys.error_of(toys.fit, model, fixed=fixed))
    return errors


@pytest.mark.parametrize("ranks", [1, 2])
def test_calls_that_stock_rejects_get_stocks_errors(ranks):
    for name, (stock, fixed) in run_ranks(ranks, errors_of_misuses)[0].items():
        assert stock is not None, name
        assert fixed == stock, name


def warnings_of(fixed):
    def step(module):
        module.log("count", 1.0 if module.batch_idx == 0 else torch.tensor(1), sync_dist=True)
        module.log("local", 1.0, on_epoch=True)
        module.log("zero", 1.0, on_epoch=True, sync_dist=True, rank_zero_only=True)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        toys.fit(toys.Toy(training_step=step), fixed=fixed)
    return sorted({str(warning.message) for warning in caught if "self.log" in str(warning.message)})


def test_stocks_warnings_are_kept():
    stock, fixed = (run_on_new_ranks(2, warnings_of, fixed)[0] for fixed in (False, True))
    assert len(stock) == 2
    assert fixed == stock
