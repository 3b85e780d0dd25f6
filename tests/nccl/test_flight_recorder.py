"""The dumps that the real NCCL process group writes are read, and the manual's recipe for them works."""

import os
import re
import shlex
import shutil

import pytest

import kit
from tests.nccl import standin
from tests.support import jobs
from tests.support.paths import ROOT

MANUAL = ROOT / "docs" / "clusters.md"


def verdicts(folder, name, ring=2000):
    """From the pickles, and from the JSON."""
    standin.run_untraced(folder, standin.PROGRAMS / "dumps.py", name, ranks=3, env={"TORCH_FR_BUFFER_SIZE": str(ring)})
    return [kit.load(folder / form).verdict for form in ("pickle", "json")]


@pytest.mark.parametrize("ring", [2000, 21])
def test_a_healthy_job_with_coalesced_launches_has_no_finding(tmp_path, ring):
    for verdict in verdicts(tmp_path, "healthy", ring):
        assert (verdict.outcome, verdict.backend, verdict.findings) == ("unknown", "nccl", []), verdict


@pytest.mark.parametrize(
    ("name", "ring", "outcome", "ranks", "mentions"),
    [
        ("uneven_gather_against_all_reduce", 2000, "deadlock", [2], "all_gather"),
        ("uneven_gather_against_all_reduce", 21, "deadlock", [2], "all_gather"),
        ("uneven_gather_without_one_rank", 2000, "stalled", [2], "all_gather"),
        ("batch_without_one_rank", 2000, "stalled", [2], "rec(ei)?v|send"),
        ("batch_names_the_wrong_peer", 2000, "stalled", [1], "rec(ei)?v|send"),
    ],
)
def test_a_hang_in_a_coalesced_launch_is_explained(tmp_path, name, ring, outcome, ranks, mentions):
    from_pickles, from_json = verdicts(tmp_path, name, ring)

    for verdict in (from_pickles, from_json):
        assert verdict.outcome == outcome, verdict
        assert verdict.findings[0].ranks == ranks, verdict
        assert re.search(mentions, str(verdict)), verdict
    assert any(source.endswith("# cite") for source in jobs.cited_sources(from_pickles.findings[0])), from_pickles


def test_the_recipe_works_as_written(tmp_path):
    recipe = re.search(r"## Flight Recorder dumps.*?```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    commands = {"torchrun": [standin.python(), "-m", "torch.distributed.run"], "ranktrace": jobs.RANKTRACE}
    (tmp_path / "bin").mkdir()
    for name, words in commands.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    shutil.copy(standin.PROGRAMS / "world.py", tmp_path)
    shutil.copy(standin.PROGRAMS / "crashes.py", tmp_path)
    (tmp_path / "train.py").write_text("import crashes\ncrashes.never_comes()\n")
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"}

    output = standin.shell(tmp_path, recipe, env | {"PET_LOCAL_ADDR": "127.0.0.1"}, status=1)

    verdict = kit.load(tmp_path / "dumps").verdict
    assert (verdict.outcome, verdict.findings[0].ranks) == ("stalled", [1]), output
    assert verdict.findings[0].headline in output
