"""On a network file system the ranks write to a spool, and the run folder gets a copy that is always whole."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kit
from kit.format import files, mirror
from kit.format.entries import CommunicatorEntry, ExitEntry, Process, SignatureEntry, SiteEntry, encode_entry
from kit.format.launch import Outcome, Proof
from kit.format.moment import Moment
from kit.format.mounts import is_local_among, parse_mounts
from kit.format.records import State
from kit.format.settings import Settings
from kit.format.spool import Spool
from kit.format.writer import TraceWriter
from kit.frameworks.lookup import classify_stack
from kit.launch.node.notices import Notices, StopNotice
from kit.reader.run_folder import FolderReader
from kit.reader.structure import Structure
from kit.reader.table import EntryPool
from kit.reader.trace_files import TraceReader
from tests.support import jobs

NAME = files.trace_name("a", "h", 1)


def test_only_a_known_kind_of_disk_is_local_and_links_are_followed(tmp_path):
    (tmp_path / "runs").symlink_to("/shared disk/me")
    (tmp_path / "near").symlink_to("elsewhere")
    (tmp_path / "loop").symlink_to("loop")
    mounts = parse_mounts(
        "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        "2 1 0:9 / /shared\\040disk rw - autofs systemd-1 rw\n"
        "3 2 0:7 / /shared\\040disk rw - lustre 10.0.0.1@tcp:/fs rw\n"
        "4 3 8:2 / /shared\\040disk/scratch rw - xfs /dev/sdb rw\n"
        "5 1 0:8 / /new rw - futurefs none rw\n"
    )
    local = [f"{tmp_path}/near/a", f"{tmp_path}/loop/a", "/shared disk/scratch/a", "/newer"]
    network = [f"{tmp_path}/runs/a", "/shared disk", "/shared disk/a", "/new/a"]

    assert [path for path in local + network if is_local_among(mounts, path)] == local


class Rank:
    """Writes a trace in a spool, with a site of its own for each collective."""

    def __init__(self, tmp_path):
        self.folder, self.spool = tmp_path / "run", tmp_path / "spool"
        (self.folder / files.TRACE_FOLDER).mkdir(parents=True)
        self.spool.mkdir()
        self.writer = TraceWriter(str(self.spool / NAME), Process(0, 1, "h", 1, "a", started=1), capacity=300)
        self.writer.add(CommunicatorEntry("0", (0,), "gloo"))
        self.writer.add(SignatureEntry("barrier", 0))
        self.mirror = mirror.Mirror(Spool(str(self.folder), "a", str(self.spool)))
        self.original = TraceReader(self.spool / (NAME + files.TABLE_SUFFIX), EntryPool(classify_stack, Structure([])))
        self.copies = FolderReader([self.folder], classify_stack)

    def issue(self):
        site, position = self.writer.add(SiteEntry()), self.writer.calls.count
        return self.writer.calls.append(0, State.WAITING, 0, 0, 0, 0, 0, *Moment(), 1 + position, 0, position, site, 0)

    def finish(self, index):
        self.writer.calls.set_progress(index, 9, State.DONE, 0, 0, 0)

    def end(self):
        (self.spool / "a.ends").write_bytes(encode_entry(ExitEntry("h", 1, 5, 0)))


def test_a_copy_is_whole_after_every_write_and_the_same_in_the_end(tmp_path, monkeypatch):
    rank, chance, write, waiting = Rank(tmp_path), random.Random(0), mirror._write, []

    def write_and_read(*args):
        write(*args)
        for trace in rank.copies.read().traces:
            assert not trace.incomplete
            assert trace.calls["position"].tolist() == list(range(trace.dropped_calls, trace.recorded))

    monkeypatch.setattr(mirror, "_write", write_and_read)
    for _ in range(60):
        waiting += [rank.issue() for _ in range(chance.choice([0, 0, 0, 1, 40, 400]))]
        chance.shuffle(waiting)
        while len(waiting) > chance.randrange(4):
            rank.finish(waiting.pop())
        rank.mirror.update()

        assert np.array_equal(rank.copies.read().traces[0].calls, rank.original.read().calls)


def test_over_quota_the_copy_says_that_it_is_incomplete_until_it_has_caught_up(tmp_path, monkeypatch):
    rank, write = Rank(tmp_path), mirror._write
    rank.mirror.update()
    rank.issue()
    rank.end()

    def overwrite_only(path, pieces, *mode):
        if any(offset + len(data) > os.path.getsize(path) for offset, data in pieces):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        write(path, pieces, *mode)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="quota"):
        patch.setattr(mirror, "_write", overwrite_only)
        rank.mirror.update()
    (behind,) = rank.copies.read().traces
    rank.mirror.update()
    (caught_up,) = rank.copies.read().traces

    assert (bool(behind.incomplete), behind.recorded, behind.exit.status) == (True, 0, None)
    assert (bool(caught_up.incomplete), caught_up.recorded, caught_up.exit.status) == (False, 1, 0)


def test_zeros_in_a_growing_file_are_forgotten_once_its_text_has_arrived(tmp_path):
    rank = Rank(tmp_path)
    rank.issue()
    rank.end()
    rank.mirror.update()
    texts = {path: path.read_bytes() for path in rank.folder.glob("trace/*") if path.suffix in (".table", ".ends")}

    for path, text in texts.items():
        path.write_bytes(text[:-20] + bytes(10) + text[-10:])
    (early,) = rank.copies.read().traces
    for path, text in texts.items():
        path.write_bytes(text)
    (late,) = rank.copies.read().traces

    assert (bool(early.incomplete), early.exit.status) == (True, None)
    assert (late.incomplete, late.recorded, late.exit.status) == ("", 1, 0)


def test_a_notice_goes_into_a_file_that_was_there_before_and_is_taken_once(tmp_path):
    (tmp_path / files.TRACE_FOLDER).mkdir()
    sender, receiver = Notices(tmp_path, "a"), Notices(tmp_path, "b")
    before, notice = set(tmp_path.glob("trace/*")), StopNotice.now(Proof(Outcome.DEADLOCK, "t", ((0, 1),)))

    sender.send_stop(["b", "ended"], notice)

    assert set(tmp_path.glob("trace/*")) == before
    assert (sender.take_stop(), receiver.take_stop(), receiver.take_stop()) == (None, notice, None)


@pytest.fixture
def mount(tmp_path):
    """A FUSE file system at `tmp_path / "net"`. Gives its server's process."""
    for name in ("disk", "net"):
        (tmp_path / name).mkdir()
    if not shutil.which("bindfs"):
        pytest.skip("needs bindfs")
    with subprocess.Popen(["bindfs", "-f", "--no-allow-other", "disk", "net"], cwd=tmp_path) as server:
        try:
            jobs.wait_until(lambda: os.path.ismount(tmp_path / "net") or server.poll() is not None, "it is mounted")
            if server.returncode is not None:
                pytest.skip("may not mount a FUSE file system")
            yield server
        finally:
            server.send_signal(signal.SIGCONT)
            server.terminate()


# It works on while the run folder hangs, and then its ranks deadlock.
_UNDER_A_HANG = """
import os, signal, sys, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
os.kill(int(sys.argv[1]), signal.SIGSTOP)
for _ in range(300):
    dist.all_reduce(torch.ones(1))
time.sleep(1.2)
dist.barrier()
assert "/net/" not in open("/proc/self/maps").read()
os.kill(int(sys.argv[1]), signal.SIGCONT)
dist.all_reduce(torch.ones(1)) if dist.get_rank() else dist.barrier()
"""


def test_ranks_work_on_while_the_folder_hangs_and_their_deadlock_is_proven_and_saved(tmp_path, mount):
    (tmp_path / "job.py").write_text(_UNDER_A_HANG)
    words = ["run", "--out", "net/run", "--ranks", 2, "--timeout", 120, "job.py", mount.pid]

    with jobs.started(tmp_path, *words, forked=True) as launcher:
        shown, _ = launcher.communicate(timeout=jobs.DEADLINE_S)

    run = kit.load(tmp_path / "disk" / "run")
    jobs.assert_ended_by_watcher(run)
    assert [trace.recorded for trace in run._recording.traces] == [303, 303], shown
    assert not Spool.of(str(tmp_path / "net" / "run"), run._recording.launches[0].id).exists()


# A rank with no launcher on its node. It has no child, and nothing else keeps its output open.
_ALONE = """
import os, signal, sys
from kit.format.settings import Settings
from kit.probe.recorder import Recorder
trace = Recorder(Settings.from_environment()).open(0, 1)
trace.table.note_limit("its last words")
try:
    os.wait()
except ChildProcessError:
    print(trace.stem, flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("end", ["exits", "killed"])
def test_a_rank_without_a_launcher_gets_a_copier_that_saves_its_trace_and_clears_up(tmp_path, mount, end):
    folder = tmp_path / "net" / "run"
    (folder / files.TRACE_FOLDER).mkdir(parents=True)
    environment = os.environ | Settings(str(folder), "a", str(tmp_path / "nobody")).to_environment()

    stem = subprocess.run([sys.executable, "-c", _ALONE, end], env=environment, capture_output=True, timeout=60).stdout

    spool = Path(stem.decode()).parent
    assert str(spool) == Spool.of(str(folder), "a").path
    jobs.wait_until(lambda: not spool.exists(), "the spool is gone")
    (trace,) = FolderReader([tmp_path / "disk" / "run"], classify_stack).read().traces
    assert trace.limits == ["its last words"]
