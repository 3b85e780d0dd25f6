"""Times jobs against each other. All are alive, and take turns at a short burst of steps while the others sleep.

So each ratio compares the same second or so of the machine's life.
"""

import contextlib
import socket
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.families import family_in

SCRIPT = Path(__file__).with_name("timed_job.py")
_DEADLINE_S = 300


class Workload(NamedTuple):
    name: str
    compute_ms: int
    steps: int  # in a burst
    bursts: int
    warm_up: int = 2  # bursts


class TimedJob:
    def __init__(self, family, command, layers, width):
        path = family.folder / "socket"
        family.env |= {"TIMED_SOCKET": str(path), "TIMED_LAYERS": str(layers), "TIMED_WIDTH": str(width)}
        family.env |= {"OMP_NUM_THREADS": "1"}
        self._ranks, deadline = [], time.monotonic() + _DEADLINE_S
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(path))
            server.listen()
            server.settimeout(1)
            process = family.start(*command)
            while len(self._ranks) < 2:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("it never trained:\n" + (family.folder / "output.log").read_text()[-3000:])
                with contextlib.suppress(TimeoutError):
                    self._ranks.append(server.accept()[0])
        self._answers = [rank.makefile() for rank in self._ranks]
        for rank, answer in zip(self._ranks, self._answers, strict=True):
            rank.settimeout(_DEADLINE_S)
            answer.readline()

    def milliseconds_a_step(self, workload):
        for rank in self._ranks:
            rank.sendall(f"{workload.steps} {workload.compute_ms}\n".encode())
        return max([float(answer.readline()) for answer in self._answers]) / workload.steps * 1000


@contextlib.contextmanager
def timed_job(command, layers=1, width=32):
    """`command` starts both ranks of SCRIPT. No process outlives the block."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, family_in(Path(folder)) as family:
        yield TimedJob(family, command, layers, width)


def overhead(plain, other, workload, label="traced"):
    """Prints the figures, and returns the median by which `other`'s steps are longer."""
    times = {plain: [], other: []}
    for burst in range(workload.warm_up + workload.bursts):
        for job in (plain, other) if burst % 2 else (other, plain):
            times[job].append(job.milliseconds_a_step(workload))
    theirs, ours = (each[workload.warm_up :] for each in times.values())
    low, median, high = statistics.quantiles([one / base - 1 for one, base in zip(ours, theirs, strict=True)], n=4)
    print(
        f"{workload.name}: {statistics.median(theirs):.2f} ms untraced, {statistics.median(ours):.2f} ms {label}, "
        f"overhead {median:.1%} (quartiles {low:.1%} to {high:.1%})",
        flush=True,
    )
    return median
