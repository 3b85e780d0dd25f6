"""Diagnosis of a generated run with one faulty rank, at several sizes: `python -m tests.benchmarks.scale`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kit.format import files, records
from kit.format.entries import CommunicatorEntry, FrameEntry, Process, SignatureEntry, SiteEntry
from kit.format.frames import Frame
from kit.format.launch import Launch
from kit.format.moment import Stage
from kit.format.records import State
from kit.format.writer import TraceWriter
from kit.launch.folder import write_launch
from kit.model.trace import CALL_DTYPE
from tests.support.jobs import RANKTRACE

SIZES = [(1024, 10_000), (256, 10_000), (1024, 2_500)]
MOST_SECONDS, MOST_BYTES, MOST_REPORT_BYTES = 10, 2e9, 10e6
KEYS = 4
LIBRARY_DEPTH = 30


def generate(folder, ranks, collectives, faulty):
    """Each step reduces gradients and logs some keys. In the last, `faulty` skips a key and drifts into a mismatch."""
    (folder / files.TRACE_FOLDER).mkdir()
    (folder / files.RUN_FILE).write_text(json.dumps({"format": files.FORMAT, "job": None}))
    write_launch(
        folder, Launch(id="0", command=["ranktrace", "run", "train.py"], ended=1, stopped="deadlock", stopped_at=2**61)
    )
    period = 1 + 2 * KEYS
    for rank in range(ranks):
        stem = str(folder / files.TRACE_FOLDER / files.trace_name("0", f"node{rank // 8}", rank))
        writer = TraceWriter(stem, Process(rank, ranks, f"node{rank // 8}", pid=rank, launch="0", started=1))
        writer.add(CommunicatorEntry("0", tuple(range(ranks)), "gloo"))
        for op, dtype in (("all_reduce", "float32"), ("barrier", "")):
            writer.add(SignatureEntry(op, 0, dtype))
        library = [
            writer.add(FrameEntry(Frame("/lib/torch/autograd/graph.py", line, "backward")))
            for line in range(LIBRARY_DEPTH)
        ]
        for site in range(1 + KEYS):
            line = writer.add(FrameEntry(Frame("train.py", 10 + site, "training_step", f"line {10 + site}", True)))
            logging = {"key": f"key{site}", "level": "step", "logged_at": line} if site else {}
            writer.add(SiteEntry((line, *library), "training_step", **logging))
        order = np.arange(collectives + 2)
        skipped = (collectives // period - 1) * period + 3
        if rank == faulty:
            order[skipped:] += 2
        order = order[: skipped + period - 4]
        calls = np.zeros(len(order), CALL_DTYPE)
        calls["position"], calls["site"], calls["signature"] = (
            np.arange(len(order)) + 1,
            (order % period + 1) // 2,
            order % period % 2,
        )
        calls["elements"] = np.where(calls["site"] == 0, 1000, 1 - calls["signature"])
        calls["run"], calls["stage"], calls["step"], calls["state"] = 1, Stage.TRAIN, order // period + 1, State.DONE
        calls["start"] = 10**18 + np.arange(len(order)) * 10**6 + rank
        calls["end"] = calls["start"] + 5 * 10**5
        calls["state"][-1], calls["end"][-1] = State.WAITING, 0
        with open(stem + files.CALLS_SUFFIX, "r+b") as file:
            file.seek(records.COUNT_OFFSET)
            file.write(records.COUNT.pack(len(calls)))
            file.seek(records.HEADER_SIZE)
            file.write(calls.tobytes())


def measure(*words):
    """The wall time, peak memory and output of a whole command, start-up and reading included."""
    began = time.perf_counter()
    process = subprocess.Popen([*RANKTRACE, *map(str, words)], stdout=subprocess.PIPE)
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output


def main():
    seconds, met = {}, True
    for ranks, collectives in SIZES:
        with tempfile.TemporaryDirectory() as name:
            folder, faulty = Path(name), ranks * 2 // 3
            generate(folder, ranks, collectives, faulty)
            seconds[ranks, collectives], memory, output = measure("diagnose", folder, "--json")
            finding = json.loads(output)["findings"][0]
            assert (finding["ranks"], finding["keys"][0]) == ([faulty], "key2"), finding["headline"]
            took = seconds[ranks, collectives]
            print(f"{ranks} ranks x {collectives}: {took:.1f} s, {memory / 1e9:.2f} GB, names rank {faulty}")
            met &= seconds[ranks, collectives] < MOST_SECONDS and memory < MOST_BYTES
            if (ranks, collectives) == SIZES[0]:
                took, memory, _ = measure("report", folder, "-o", folder / "report.html")
                size = (folder / "report.html").stat().st_size
                print(f"  its report: {size / 1e6:.1f} MB, in {took:.1f} s and {memory / 1e9:.2f} GB")
                met &= size < MOST_REPORT_BYTES
    for what, smaller in (("ranks", SIZES[1]), ("collectives", SIZES[2])):
        ratio = seconds[SIZES[0]] / seconds[smaller]
        print(f"4 times the {what} take {ratio:.1f} times as long")
        met &= ratio < 5
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
