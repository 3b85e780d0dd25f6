"""No view is ever written over what it was made from."""

import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import kit
from kit.cli import cli
from kit.errors import RanktraceError
from tests.support.paths import FIXTURES

FIXTURE = FIXTURES / "format-1/crossed-keys"
LOG = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURE, "run")
    os.mkdir("logs")
    for name in ("job.out", "other.out", "logs/node0", "run/notes.html", "train", "config.json"):
        Path(name).write_text(LOG)
    os.symlink("job.out", "symlink.html")
    os.link("job.out", "hard-link.html")
    os.link("run/run.json", "hard-link.json")
    os.symlink("../other.out", "logs/node1")
    os.symlink("run", "latest")
    (record,) = Path("run").glob("launch-*.json")
    job = {"cwd": str(tmp_path), "script": "train", "command": ["ranktrace", "run", "train", "--config=config.json"]}
    record.write_text(json.dumps(json.loads(record.read_text()) | job))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def ranktrace(words):
    return CliRunner().invoke(cli, words.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    "words",
    [
        *(f"report job.out -o {name}" for name in ("job.out", "symlink.html", "hard-link.html", "new/../job.out")),
        "report symlink.html -o job.out",
        "report other.out job.out -o job.out",
        *(f"report logs -o {name}" for name in ("logs/node0", "other.out")),
        *(f"report run -o {name}" for name in ("run/notes.html", "train")),
        *(
            f"export run -o {name}"
            for name in ("latest/run.json", "hard-link.json", "run/launch-2.json", "config.json")
        ),
    ],
)
def test_an_input_is_refused_as_the_output(words):
    before = contents()

    with pytest.raises(RanktraceError, match="choose another file to write"):
        ranktrace(words)

    assert contents() == before


def test_it_is_refused_in_python_too():
    before = contents()

    for write in (kit.load("other.out", "job.out").report, kit.load("job.out").timeline().save):
        with pytest.raises(RanktraceError, match=r"is the input .*job\.out"):
            write("hard-link.html")

    assert contents() == before


@pytest.mark.parametrize("words", ["report logs -o logs/report.html", "export run -o run/trace.json"])
def test_a_view_may_be_written_among_its_inputs_and_written_again(words):
    assert [ranktrace(words).exit_code for _ in range(2)] == [0, 0]
    assert Path(words.split()[-1]).stat().st_size
