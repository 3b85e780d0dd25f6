"""The notebooks run the scenarios for real. Here are the rules that hold for all of them."""

import argparse
import ast
from pathlib import Path

import pytest

from kit import scenarios

SCRIPTS = sorted(Path(scenarios.__file__).parent.glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_scenario_never_imports_kit(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["kit" if node.level else node.module for node in nodes if isinstance(node, ast.ImportFrom)]

    assert "kit" not in {module.partition(".")[0] for module in modules}


@pytest.mark.parametrize(
    ("gpus", "accelerator", "said"),
    [(0, "cpu", "CPU with Gloo"), (1, "cpu", "CPU with Gloo"), (2, "gpu", "GPUs with NCCL")],
)
def test_gpus_are_chosen_only_if_each_rank_can_have_one(monkeypatch, capsys, gpus, accelerator, said):
    from kit.scenarios import common

    monkeypatch.setattr(common.torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(common.pl, "Trainer", dict)

    given = common.trainer_for(argparse.Namespace(devices=2, progress_bar=True), common.Record())

    assert (given["accelerator"], given["devices"]) == (accelerator, 2)
    assert said in capsys.readouterr().out
