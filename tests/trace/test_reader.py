"""Saved runs open, and damaged ones are read up to the damage or refused in one line."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import kit
from kit.trace import layout
from kit.trace.chrome import write_chrome_trace
from kit.trace.reader import TraceReader
from kit.trace.writer import TraceWriter

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED = sorted(FIXTURES.glob("format-*/*"))
DEADLOCK = FIXTURES / "format-1" / "epoch-end-deadlock"


def write_trace(stem, count, capacity):
    writer = TraceWriter(
        str(stem), {"rank": 0, "world": 1, "host": "h", "pid": 1, "launch": "a", "started": 1}, capacity
    )
    writer.add("group", name="0", ranks=[0], backend="gloo", timeout=None)
    writer.add("signature", op="barrier", group=0)
    writer.add("site")
    for position in range(count):
        writer.calls.append(0, layout.DONE, 0, 0, *layout.NO_MOMENT, 100 + position, 0, position, 0, 0)
    return TraceReader(stem.with_suffix(layout.TABLE_SUFFIX), {})


@pytest.mark.parametrize("count", [0, 1, 1999, 2000, 2001, 5555])
def test_a_ring_gives_its_newest_records_in_order(tmp_path, count):
    reader = write_trace(tmp_path / "rank", count, capacity=2000)

    whole, tail = reader.read(), reader.read(tail=7)

    assert whole.calls["position"].tolist() == list(range(count))[-1999:]
    assert tail.calls["position"].tolist() == list(range(count))[-7:]
    assert (whole.recorded, tail.recorded, whole.incomplete) == (count, count, "")


@pytest.mark.parametrize(("count", "last_seen"), [(0, 1), (3, 102)])
def test_a_rank_that_dies_before_its_first_pulse_was_last_seen_at_its_last_record(tmp_path, count, last_seen):
    assert write_trace(tmp_path / "rank", count, capacity=2000).read().pulse == last_seen


def test_every_released_format_has_a_saved_run():
    assert {path.parent.name for path in SAVED} == {f"format-{number + 1}" for number in range(layout.FORMAT)}


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_saved_run_opens_whole_with_the_verdict_that_it_had(folder):
    saved = json.loads((folder / "verdict.json").read_text())

    run = kit.load(folder)

    def gist(verdict):
        findings = [(each["kind"], each["keys"], each["places"][0]["line"]) for each in verdict["findings"]]
        return verdict["outcome"], verdict["summary"], findings

    assert gist(run.verdict.to_dict()) == gist(saved)
    assert run.verdict.trace_complete
    assert all(len(trace.values) for trace in run._recording.attempt.traces.values())
    assert "distributed" in run.output(0)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(DEADLOCK, tmp_path / "run"))


def test_a_trace_cut_inside_a_record_is_read_up_to_the_cut(copy):
    whole = kit.load(copy)._recording.attempt.traces[0]
    path = copy / "trace" / (Path(whole.process["stem"]).name + layout.CALLS_SUFFIX)
    path.write_bytes(path.read_bytes()[: layout.HEADER_SIZE + 10 * whole.calls.itemsize + 5])

    run = kit.load(copy)

    assert np.array_equal(run._recording.attempt.traces[0].calls, whole.calls[:10])
    assert (run.outcome, run.verdict.trace_complete) == ("unknown", False)


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("run.json", '{"format": 2}', "format 2, newer than"),
        ("run.json", '{"form', "cut off"),
        ("run.json", '["another", "tool"]', "not written by ranktrace"),
        ("run.json", None, "truncated"),
        ("launch-*.json", "{", "cut off or damaged"),
        ("launch-*.json", None, "truncated"),
        ("trace/*.calls", "x" * 200, "not a ranktrace file"),
        ("trace/*.table", "", "no readable trace"),
        ("trace/*", None, "truncated"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused_with_its_cause(copy, pattern, content, cause):
    for path in copy.glob(pattern):
        path.unlink() if content is None else path.write_text(content)

    with pytest.raises(kit.RanktraceError, match=cause):
        kit.load(copy)


def damage(content, chance):
    at, kind = chance.randrange(len(content) + 1), chance.randrange(5)
    if kind == 0:
        return content[:at]
    if kind == 1:
        return content[:at] + chance.randbytes(8) + content[at + 8 :]
    if kind == 2:
        return content[:at] + content[at + chance.randrange(200) :]
    lines = content.splitlines(keepends=True)
    if kind == 3 or not content.startswith(b'{"is"'):
        return b"".join(line for line in lines if chance.random() > 0.02)
    number = chance.randrange(len(lines))
    entry = json.loads(lines[number])
    entry[chance.choice(sorted(entry))] = chance.choice([None, -1, 10**30, "x", [], [7], {}, 1.5, True])
    return b"".join([*lines[:number], json.dumps(entry).encode() + b"\n", *lines[number + 1 :]])


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: folder.name)
def test_no_damage_gives_a_traceback(tmp_path, folder):
    copy = Path(shutil.copytree(folder, tmp_path / "run"))
    files = sorted(path for path in copy.rglob("*") if path.is_file() and path.suffix != ".log")
    opened = 0
    for seed in range(300):
        chance = random.Random(seed)
        path = chance.choice(files)
        content = path.read_bytes()
        path.write_bytes(damage(content, chance))
        try:
            run = kit.load(copy)
            assert run.outcome in ("completed", "deadlock", "crashed", "unknown"), seed
            assert json.loads(run.verdict.to_json())["format"] == layout.FORMAT
            if seed % 10 == 0:
                write_chrome_trace(run._recording, tmp_path / "trace.json")
            opened += 1
        except kit.RanktraceError as error:
            assert "\n" not in str(error)
        path.write_bytes(content)
    assert opened > 150
