"""With a library newer than those tested, the backend works or says what it misses."""

import inspect

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.trainer.connectors.logger_connector import logger_connector, result

from kit.backend import metric_objects
from kit.backend.errors import SafeLoggingError
from kit.backend.lightning_internals.results import ResultsAdapter
from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks

pytestmark = toys.needs_lightning_2


def step(module, **options):
    for name in ("a", "b")[:: 1 - 2 * module.global_rank]:
        module.log(name, {"a": 1.0, "b": 10.0}[name] + module.global_rank, sync_dist=True, **options)
    module.total.update(1.0)
    module.log("total", module.total, on_step=False, on_epoch=True)


def unchanged(patch):
    pass


def new_argument(patch):
    log, collect, given = pl.LightningModule.log, result._ResultCollection.log, {}

    def module_log(self, *args, smooth=False, **kwargs):
        given["smooth"] = smooth
        log(self, *args, **kwargs)

    def collection_log(self, *args, smooth=False, **kwargs):
        collect(self, *args, **kwargs)

    smooth = inspect.Parameter("smooth", inspect.Parameter.KEYWORD_ONLY, default=False)
    collection_log.__signature__ = inspect.Signature([*inspect.signature(collect).parameters.values(), smooth])
    patch.setattr(pl.LightningModule, "log", module_log)
    patch.setattr(result._ResultCollection, "log", collection_log)
    adapter_log = ResultsAdapter.log  # Lightning would pass the new argument on to it.
    patch.setattr(ResultsAdapter, "log", lambda *args, **kwargs: adapter_log(*args, **kwargs, **given))


def new_argument_in_use(patch):
    new_argument(patch)
    return {"smooth": True}


def method_gone(patch):
    patch.delattr(logger_connector._LoggerConnector, "_evaluation_epoch_end")


def hooks_not_profiled(patch):
    patch.setattr(pl.trainer.call, "_call_callback_hooks", without_batch_end(pl.trainer.call._call_callback_hooks))
    module_hook = pl.trainer.call._call_lightning_module_hook
    patch.setattr(pl.trainer.call, "_call_lightning_module_hook", without_batch_end(module_hook))


def without_batch_end(call):
    return lambda trainer, hook, *args, **kwargs: (
        None if hook == "on_train_batch_end" else call(trainer, hook, *args, **kwargs)
    )


def collection_asked_for_more(patch):
    patch.setattr(toys.Toy, "on_train_start", lambda module: module.trainer._results.flush())


def metric_state_moved(patch):
    create = torchmetrics.Metric.__init__

    def without_group(self, **kwargs):
        create(self, **kwargs)
        del self.process_group

    patch.setattr(torchmetrics.Metric, "__init__", without_group)


def store_moved(patch):
    toys.join_group()
    patch.delattr(torch.distributed.distributed_c10d, "_get_default_store")


REFUSALS = {
    new_argument_in_use: "Lightning 3.1.0: it does not know the argument 'smooth'",
    method_gone: "Lightning 3.1.0: it relies on trainer._logger_connector._evaluation_epoch_end, which is gone",
    hooks_not_profiled: "Lightning 3.1.0: it did not see on_train_batch_end run",
    collection_asked_for_more: "has no 'flush'",
    metric_state_moved: f"torchmetrics {torchmetrics.__version__}: a Metric has no process_group",
    store_moved: f"torch {torch.__version__}: it cannot get the job's store",
}


def after(change):
    metric_objects.check_torchmetrics.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pl, "__version__", "3.1.0")
        options = change(patch) or {}
        model = toys.Toy(training_step=lambda module: step(module, **options))
        model.total = torchmetrics.SumMetric()
        try:
            return toys.floats(toys.fit(model, 2, toys.batches(1)).callback_metrics)
        except SafeLoggingError as error:
            return str(error)


def after_each_change():
    return {change: after(change) for change in (unchanged, new_argument, *REFUSALS)}


@pytest.fixture(scope="module")
def results():
    return run_on_new_ranks(2, after_each_change)


@pytest.mark.parametrize("change", [unchanged, new_argument])
def test_a_newer_lightning_that_has_what_is_relied_on_works(results, change):
    assert [of_rank[change] for of_rank in results] == [{"a": 1.5, "b": 10.5, "total": 4.0}] * 2


@pytest.mark.parametrize("change", REFUSALS)
def test_a_change_in_what_is_relied_on_is_named(results, change):
    for of_rank in results:
        assert REFUSALS[change] in of_rank[change]
        assert "unset RANKTRACE_FIX" in of_rank[change]
