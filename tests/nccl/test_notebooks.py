"""The two reported hangs on NCCL. Each notebook's own assertions check the explanation and the cured values."""

import json

import pytest

from tests.nccl import standin
from tests.support import jobs
from tests.support.families import family_in


@pytest.mark.parametrize(
    ("notebook", "scenario", "key"),
    [("01", "epoch_end", "train_loss"), ("02", "manual_optimization", "task_grads/pose_1")],
)
def test_a_notebook_reproduces_explains_and_cures_its_hang(tmp_path, notebook, scenario, key):
    with family_in(tmp_path) as family:
        parameters = ["-p", "device", "cuda", "-p", "python", standin.python()]
        done = family.run(*jobs.RANKTRACE, "demo", notebook, "--out", "reports", *parameters, timeout=900)

        assert done.returncode == 0, done.stdout
        assert family.alive() == []
    runs = tmp_path / "reports" / "runs" / scenario
    before, after = (json.loads((runs / name / "verdict.json").read_text()) for name in ("before", "after"))
    assert (before["outcome"], before["backend"]) == ("deadlock", "nccl")
    assert key in before["findings"][0]["keys"]
    assert (after["outcome"], after["backend"], after["findings"]) == ("completed", "nccl", [])
