"""The two flows from the bug reports. Stock Lightning hangs on both."""

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics

from tests.backend import toys
from tests.backend.ranks import run_ranks


def metric_at_epoch_end():
    def step(module):
        module.log("loss", 1.0 + module.global_rank + module.batch_idx, on_step=False, on_epoch=True, sync_dist=True)
        module.error.update(torch.tensor([2.0 * module.global_rank]), torch.zeros(1))

    def epoch_end(module):
        module.log("error", module.error.compute(), sync_dist=True)
        module.error.reset()

    model = toys.Toy(training_step=step, on_train_epoch_end=epoch_end)
    model.error = torchmetrics.MeanSquaredError()
    return toys.floats(toys.fit(model, max_epochs=2, enable_progress_bar=True).callback_metrics)


def test_a_metric_computed_at_epoch_end_coexists_with_the_progress_bar():
    assert run_ranks(2, metric_at_epoch_end) == [{"loss": 2.0, "error": 2.0}] * 2


class TaskGradients(pl.LightningModule):
    """One backward pass for each task. The last rank has no labels for one head in the second step."""

    def __init__(self, tasks):
        super().__init__()
        self.automatic_optimization = False
        self.net = torch.nn.Linear(2, 2)
        self.tasks, self.task, self.step, self.raw = tasks, None, 0, {}

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        for task in self.tasks:
            self.task, self.step = task, batch_idx
            self.output = self.net(batch + self.global_rank)
            self.output.retain_grad()
            self.manual_backward(self.output.pow(2).mean())
        self.optimizers().step()

    def on_after_backward(self):
        for head, gradient in enumerate(self.output.grad.mean(0)):
            if (self.global_rank, self.step, head) != (toys.size() - 1, 1, 0):
                self.raw[f"{self.task}_{head}", self.step] = float(gradient)
                self.log(f"{self.task}_{head}", gradient, sync_dist=True, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def task_gradients(tasks):
    model, logger = TaskGradients(tasks), toys.Rows()
    toys.fit(model, 3, logger=logger)
    return model.raw, logger.rows


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("tasks", [["depth"], ["depth", "boxes"]])
def test_a_gradient_missing_on_one_rank_is_reduced_over_the_others(size, tasks):
    results = run_ranks(size, task_gradients, tasks)

    def mean(name, steps):
        values = [raw[name, step] for raw, _ in results for step in steps if (name, step) in raw]
        return pytest.approx(sum(values) / len(values), rel=1e-6)

    names = [f"{task}_{head}" for task in tasks for head in range(2)]
    right = [(step, {"epoch": 0, **{f"{name}_step": mean(name, [step]) for name in names}}) for step in range(3)]
    right.append((2, {"epoch": 0, **{f"{name}_epoch": mean(name, range(3)) for name in names}}))
    assert [rows for _, rows in results] == [right] * size
