"""How the backend is switched on, and that it leaves no mark."""

import copy
import importlib
import importlib.metadata
import importlib.util
import json
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch

import kit
from kit.backend.callback import SafeLogging
from tests.backend import toys
from tests.backend.ranks import run_on_new_ranks, run_ranks
from tests.support.fork_ranks import free_port
from tests.support.paths import ROOT

SCRIPT = """
import importlib, json, sys, torch
package, strategy = sys.argv[1:3]
pl = importlib.import_module(package)

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        for name in ("a", "b")[:: 1 - 2 * self.global_rank]:
            self.log(name, {"a": 1.0, "b": 10.0}[name] + self.global_rank, sync_dist=True)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

if __name__ == "__main__":
    callbacks = importlib.import_module("kit").SafeLogging() if sys.argv[3] == "callback" else None
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=callbacks)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))
    if trainer.is_global_zero:
        json.dump({name: float(value) for name, value in trainer.callback_metrics.items()}, open("shown.json", "w"))
"""


def run_python(folder, *arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **environment}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stderr=subprocess.PIPE) as process:
        try:
            return process.communicate(timeout=180)[1].decode(), process.returncode
        except subprocess.TimeoutExpired:
            for stuck in [*psutil.Process(process.pid).children(recursive=True), process]:
                stuck.kill()
            raise


def launch(folder, launcher, arguments, fix):
    """What `python` or `torchrun` does, in a process that has its imports behind it."""
    os.chdir(folder)
    del os.environ["LOCAL_RANK"]
    os.environ.update(RANKTRACE_FIX=fix, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]))
    script = str(folder / "train.py")
    if launcher == "torchrun":
        options = ["--nproc-per-node=2", f"--master-port={free_port()}", "--start-method=fork", "--run-path"]
        torch.distributed.run.main([*options, script, *arguments])
    else:
        sys.argv = [script, *arguments]
        runpy.run_path(script, run_name="__main__")
    return [child.wait(60) for child in psutil.Process().children() if script in child.cmdline()]


@pytest.mark.parametrize(
    ("launcher", "package", "switch"),
    [
        ("ddp", "pytorch_lightning", "environment"),
        ("ddp_spawn", "pytorch_lightning", "callback"),
        ("ddp_fork", "lightning.pytorch", "callback"),
        ("torchrun", "lightning.pytorch", "environment"),
    ],
)
def test_keys_in_different_orders_are_matched_under_each_launcher(tmp_path, launcher, package, switch):
    pytest.importorskip(package)
    if switch == "environment" and not any(importlib.metadata.distributions(name="ranktrace")):
        pytest.skip("entry points need the package to be installed")
    (tmp_path / "train.py").write_text(SCRIPT)
    arguments = [package, launcher.replace("torchrun", "ddp"), switch]
    fix = "1" if switch == "environment" else "0"
    assert not any(run_on_new_ranks(1, launch, tmp_path, launcher, arguments, fix)[0])
    assert json.loads((tmp_path / "shown.json").read_text()) == {"a": 1.5, "b": 10.5}


def test_the_entry_points_import_nothing_while_switched_off(tmp_path):
    code = (
        "import sys; from kit.backend import entry;"
        "assert entry.lightning_callbacks() == entry.pytorch_lightning_callbacks() == [];"
        "assert 'torch' not in sys.modules"
    )
    assert run_python(tmp_path, "-c", code, RANKTRACE_FIX="0") == ("", 0)


def sum_of_ranks(module):
    module.log("x", 1.0 + module.global_rank, sync_dist=True, reduce_fx="sum", on_step=False, on_epoch=True)


def with_callbacks_from_two_copies():
    folder = Path(kit.__file__).parent
    spec = importlib.util.spec_from_file_location("copy_of_kit", folder / "__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    callbacks = [importlib.import_module("copy_of_kit.backend.callback").SafeLogging(), SafeLogging()]
    layers = []

    def step(module):
        sum_of_ranks(module)
        layers.append(len(type(module.trainer._logger_connector).__mro__))

    trainer = toys.fit(toys.Toy(training_step=step), callbacks=callbacks)
    return toys.floats(trainer.callback_metrics), layers[0] - len(type(trainer._logger_connector).__mro__)


def test_several_callbacks_install_once():
    assert run_on_new_ranks(2, with_callbacks_from_two_copies) == [({"x": 6.0}, 1)] * 2


def attributes_of(trainer, model):
    epoch_loop = trainer.fit_loop.epoch_loop
    owners = [model, trainer.profiler, trainer.fit_loop, epoch_loop, epoch_loop.val_loop, trainer.test_loop]
    results = [type(epoch_loop._results), type(epoch_loop.val_loop._results), type(trainer._logger_connector)]
    return [sorted(vars(owner)) for owner in owners], [kind.__module__ for kind in results]


def attributes_after(raises):
    after = []
    for fixed in (False, True):
        model = toys.Toy(training_step=(lambda module: 1 / 0) if raises else sum_of_ranks)
        trainer = toys.trainer(fixed, limit_val_batches=0)
        toys.error_of(trainer.fit, model, toys.batches(2))
        after.append(attributes_of(trainer, model))
    return after


@pytest.mark.parametrize("raises", [False, True])
def test_the_trainer_and_the_module_are_stock_again_afterwards(raises):
    stock, fixed = run_ranks(1, attributes_after, raises)[0]
    assert fixed == stock


def another_trainer_inside_a_fit():
    def epoch_end(module):
        inner = toys.Toy(validation_step=lambda m: m.seen.append(type(m.trainer._results).__name__))
        toys.trainer(fixed=False, devices=1).validate(inner, toys.batches(1), verbose=False)
        module.seen += inner.seen

    model = toys.Toy(training_step=sum_of_ranks, on_train_epoch_end=epoch_end)
    return toys.floats(toys.fit(model).callback_metrics), model.seen


def test_another_trainer_is_not_changed():
    assert run_ranks(2, another_trainer_inside_a_fit) == [({"x": 6.0}, ["_ResultCollection"])] * 2


def save_everything(module):
    sum_of_ranks(module)
    if module.batch_idx == 1:
        clone = copy.deepcopy(module)
        clone.log("from the copy", 1.0)
        module.seen += [pickle.dumps(module), pickle.dumps(module.trainer.fit_loop.epoch_loop._results)]
        module.trainer.callbacks, callbacks = [], module.trainer.callbacks
        module.seen.append(pickle.dumps(module.trainer))
        module.trainer.callbacks = callbacks


def saved_during_a_fit():
    checkpoints = []
    for fixed in (False, True):
        trainer = toys.fit(toys.Toy(training_step=sum_of_ranks), fixed=fixed)
        trainer.save_checkpoint("last.ckpt")
        checkpoints.append(Path("last.ckpt").read_bytes())
    model = toys.Toy(training_step=save_everything)
    shown = toys.floats(toys.fit(model).callback_metrics)
    return checkpoints, model.seen, type(pickle.loads(model.seen[-1])._logger_connector).__module__, shown


@toys.needs_lightning_2
def test_checkpoints_and_pickles_hold_nothing_of_the_backend():
    (stock, fixed), pickles, connector_module, shown = run_ranks(1, saved_during_a_fit)[0]
    assert fixed == stock
    assert [b"kit.backend" in pickled for pickled in pickles] == [False] * 3
    assert connector_module.startswith("pytorch_lightning.")
    assert shown == {"x": 2.0}


class OwnLog(toys.Toy):
    def log(self, name, value, **options):
        super().log(f"own/{name}", 2 * value, **options)


def with_own_log():
    return toys.floats(toys.fit(OwnLog(training_step=sum_of_ranks)).callback_metrics)


def test_a_modules_own_log_method_sees_every_call():
    assert run_ranks(2, with_own_log) == [{"own/x": 12.0}] * 2


def compiled():
    model = torch.compile(toys.Toy(training_step=sum_of_ranks), backend="eager")
    return toys.floats(toys.fit(model, 3).callback_metrics)


@toys.needs_lightning_2
def test_a_compiled_module():
    assert run_on_new_ranks(1, compiled) == [{"x": 3.0}]


def tuned():
    model, trainer = toys.Toy(training_step=sum_of_ranks), toys.trainer(limit_val_batches=0)
    pl.tuner.Tuner(trainer).lr_find(model, toys.batches(4), num_training=3, update_attr=False)
    trainer.fit(model, toys.batches(4))
    return toys.floats(trainer.callback_metrics)


@toys.needs_lightning_2
def test_a_fit_after_the_learning_rate_finder():
    assert run_ranks(1, tuned) == [{"x": 4.0}]


class OwnReduce(pl.strategies.DDPStrategy):
    def reduce(self, tensor, *args, **kwargs):
        return tensor


def refusal(kind):
    model, options = toys.Toy(training_step=lambda module: module.seen.append("ran")), {}
    if kind == "version":
        pl.__version__ = "2.1.4"
    elif kind == "reduce":
        options["strategy"] = OwnReduce()
    else:
        sharded = type("DeepSpeedStrategy", (pl.strategies.DDPStrategy,), {"__module__": "pytorch_lightning.stand_in"})
        options["strategy"] = sharded()
    return toys.error_of(toys.fit, model, **options), model.seen, "log" in vars(model)


@pytest.mark.parametrize(
    ("kind", "told"), [("version", "not 2.1.4"), ("reduce", "OwnReduce.reduce"), ("strategy", "not DeepSpeedStrategy")]
)
def test_what_is_not_supported_is_refused_at_set_up(kind, told):
    for (error, message), steps, half_installed in run_on_new_ranks(2, refusal, kind):
        assert (error, steps, half_installed) == ("SafeLoggingError", [], False)
        assert told in message
