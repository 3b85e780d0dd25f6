"""A framework is its record and its adapter: the rest of the code knows it only through those."""

import ast
import re
from pathlib import Path

import pytest

import kit
from kit.format.frames import Frame
from kit.frameworks import FRAMEWORKS
from kit.frameworks.lookup import classify_stack, cures_of_package
from kit.probe.adapters import ADAPTERS

PACKAGE = Path(kit.__file__).parent
# Every job uses torch. Lightning's version is a field of the trace's format, which is read by that name.
NAMES = {framework.name for framework in FRAMEWORKS} - {"torch"}
PACKAGES = {package for framework in FRAMEWORKS for package in framework.packages}
A_NAME = re.compile("|".join(rf"(?<![a-z]){re.escape(name)}s?(?![a-z])" for name in NAMES | PACKAGES), re.IGNORECASE)
FIELDS_OF_THE_FORMAT = {"lightning"}
RECORD_MODULES = {path.stem for path in (PACKAGE / "frameworks").glob("*.py") if "= Framework(" in path.read_text()}


def words_in_code(path):
    """Its names and strings. Comments and docstrings may give a framework as an example."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    values = (value for node in nodes if node not in docstrings for _, value in ast.iter_fields(node))
    return {value for value in values if isinstance(value, str)} - FIELDS_OF_THE_FORMAT


def names_a_framework(word):
    return A_NAME.search(word) or any(word.endswith(f"frameworks.{module}") for module in RECORD_MODULES)


@pytest.mark.parametrize(
    "part", ["diagnose", "reader", "untraced", "view", "launch", "probe/training", "probe/install.py"]
)
def test_no_code_names_a_framework(part):
    paths = [PACKAGE / part] if part.endswith(".py") else list((PACKAGE / part).rglob("*.py"))

    named = {(path.name, word) for path in paths for word in words_in_code(path) if names_a_framework(word)}

    assert paths and named == set()


def test_every_record_is_listed():
    assert len(FRAMEWORKS) == len(RECORD_MODULES)


def test_the_records_know_each_package_that_the_adapters_report():
    assert {package for adapter in ADAPTERS for package in adapter.packages} == PACKAGES


def test_a_cure_that_a_framework_lacks_is_torchs():
    cures = cures_of_package("transformers")

    assert "TrainingArguments" in cures.unused
    assert cures.shard_loader == cures_of_package("").shard_loader != ""


SAVES = "transformers/trainer.py:save_model"
GATHERS = "accelerate/utils/operations.py:gather"
STATE_DICT = "torch/distributed/checkpoint/state_dict.py:get_state_dict"
FULL_TENSOR = "torch/distributed/tensor/_api.py:full_tensor"
UNSHARDS = "torch/distributed/fsdp/_runtime_utils.py:_unshard"
LOOP = "lightning/pytorch/loops/fit_loop.py:advance"


@pytest.mark.parametrize(
    ("calls", "doing"),
    [
        ([SAVES, GATHERS], "saving with the Trainer"),
        ([SAVES, FULL_TENSOR], "saving with the Trainer"),
        ([SAVES, STATE_DICT, UNSHARDS], "gathering the state dict"),
        (["torch/distributed/pipelining/schedules.py:step", UNSHARDS], "gathering parameters"),
        (["lightning/pytorch/callbacks/early_stopping.py:check", "torchmetrics/metric.py:sync"], "computing a metric"),
        ([LOOP, FULL_TENSOR], "gathering a full tensor from its shards"),
        ([LOOP], "in Lightning's advance"),
    ],
)
def test_which_pattern_wins(calls, doing):
    pairs = (call.split(":") for call in calls)
    stack = tuple(Frame(f"/site-packages/{file}", 1, function, user=False) for file, function in pairs)

    assert classify_stack(stack).doing == doing
