"""What a launcher leaves in the run folder about its job's secrets."""

import json

import pytest

from kit.diagnose.run_secrets import read_place
from kit.format.launch import Launch
from kit.launch.job_secrets import JobSecrets
from kit.launch.options import Options


@pytest.fixture
def secrets(tmp_path):
    (tmp_path / "trace").mkdir()
    return JobSecrets(Options(command=("train", "--pw", "okapi", "--api-key", "z\u00e9bra-1234"), cwd=tmp_path))


def test_places_are_in_bytes_and_follow_a_log_that_is_started_again(tmp_path, secrets):
    launch, log = Launch(id="abc"), tmp_path / "rank1.log"
    log.write_bytes(b"\xff\xe2\x96\x88\r\n" * 50_000 + "tried z\u00e9bra-1234 and okapi".encode())

    assert secrets.locate(tmp_path, launch, [1]) and not secrets.locate(tmp_path, launch, [1])
    assert {read_place(tmp_path, place) for place in launch.secret_places} == {"okapi", "z\u00e9bra-1234"}

    log.write_text("now okapi")

    assert secrets.locate(tmp_path, launch, [1])
    assert [read_place(tmp_path, place) for place in launch.secret_places] == ["okapi"]


def test_the_log_of_a_rank_that_left_no_trace_is_searched_too(tmp_path, secrets):
    launch = Launch(id="abc", ended=1)
    (tmp_path / "rank1.log").write_text("now okapi")

    secrets.locate(tmp_path, launch, [0])

    assert [read_place(tmp_path, place) for place in launch.secret_places] == ["okapi"]


def test_a_trace_loses_its_secrets_and_keeps_its_length_and_its_paths(tmp_path, secrets):
    entry = {"short": "no okapi", "long": 'no "z\u00e9bra-1234"', "stack": [["/okapi/my train.py", 3]]}
    table = tmp_path / "trace/abc-1.table"
    size = table.write_text(json.dumps(entry) + "\n")

    secrets.remove_from_traces(tmp_path, "abc")

    assert json.loads(table.read_text()) == entry | {"short": "no ***", "long": 'no "<hidden>"'}
    assert table.stat().st_size == size
