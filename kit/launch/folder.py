"""Claims a run folder and writes the launcher's files in it. An earlier run's folder is never written to."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from ..diagnose.judge import judge
from ..errors import RanktraceError
from ..format import files, records
from ..format.files import replace_json
from ..format.launch import Launch
from ..model.recording import Recording
from .options import Options

JOB_VARIABLE = "RANKTRACE_JOB"
_RESERVED_BYTES = 128 << 10


def shared_job(options: Options) -> str | None:
    """A name that all the nodes of a multi-node job arrive at by themselves, or None for a job on one node."""
    environment = os.environ
    words = " ".join(options.command)
    flags = {name.replace("_", "-"): value for name, value in re.findall(r"--([\w-]+)[= ](\S+)", words)}
    if environment.get(JOB_VARIABLE):
        parts = [environment[JOB_VARIABLE]]
    elif int(environment.get("SLURM_STEP_NUM_TASKS") or 1) > 1:
        parts = [environment.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")]
    elif flags.get("nnodes", environment.get("PET_NNODES", "1")) not in ("1", "1:1") or "NODE_RANK" in environment:
        parts = [flags.get(name, "") for name in ("rdzv-id", "master-port")] + [environment.get("MASTER_PORT", "")]
        parts.append(flags.get("rdzv-endpoint", "").rpartition(":")[2])  # Nodes may know one host by different names.
    else:
        return None
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def claim_folder(options: Options) -> Path:
    job = shared_job(options)
    wanted = options.out or Path("runs", f"{options.name}-{job or time.strftime('%Y%m%d-%H%M%S')}")
    wanted = Path(os.path.abspath(wanted))
    try:
        for number in itertools.count(1):
            folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
            if _claim(folder, job):
                (folder / files.TRACE_FOLDER).mkdir(exist_ok=True)
                return folder
            if options.out and options.exact_out:
                break
    except OSError as error:
        raise RanktraceError(f"cannot create the run folder {wanted}: {error.strerror}") from None
    raise RanktraceError(f"{options.out} is not empty, and a run never overwrites anything: choose another --out")


def _claim(folder: Path, job: str | None) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / files.RUN_FILE
    if not any(folder.iterdir()):
        with contextlib.suppress(FileExistsError), open(marker, "x", encoding="utf-8") as file:
            json.dump({"format": files.FORMAT, "job": job}, file)
            return True
    if not job or not marker.exists():
        return False
    for _ in range(20):  # Another node may be writing the marker right now.
        with contextlib.suppress(ValueError, AttributeError):
            same_job = json.loads(marker.read_bytes()).get("job") == job
            return same_job and not (folder / files.VERDICT_FILE).exists()
        time.sleep(0.05)
    return False


@contextlib.contextmanager
def space_for_verdict(folder: Path, launch: str) -> Iterator[None]:
    """Hold some disk space while the job runs, so that the verdict fits even if the job fills the disk."""
    ballast = folder / files.TRACE_FOLDER / f"{launch}.reserved"
    with contextlib.suppress(OSError):
        ballast.write_bytes(os.urandom(_RESERVED_BYTES))  # Zeros would take no space where files are compressed.
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            ballast.unlink()


def write_launch(folder: Path, launch: Launch) -> None:
    """A full disk must not end the job, so a failure is only noted."""
    try:
        replace_json(str(folder / f"launch-{launch.id}.json"), dataclasses.asdict(launch))
    except OSError as error:
        fault = f"the launcher could not write its record: {error.strerror}"
        launch.probe_faults += [fault] * (fault not in launch.probe_faults)


def write_verdict(folder: Path, recording: Recording) -> None:
    replace_json(str(folder / files.VERDICT_FILE), judge(recording).to_dict())


def trim_traces(folder: Path, launch: str) -> None:
    """Give back the space that the rings had reserved. Their writers must have ended."""
    for path in (folder / files.TRACE_FOLDER).glob(f"{launch}-*"):
        with contextlib.suppress(OSError):
            if path.suffix == files.FAULTHANDLER_SUFFIX and not path.stat().st_size:
                path.unlink()
            elif path.suffix in (files.CALLS_SUFFIX, files.VALUES_SUFFIX):
                with open(path, "r+b") as file:
                    header = file.read(records.HEADER_SIZE)
                    if len(header) == records.HEADER_SIZE:
                        size = records.PREAMBLE.unpack_from(header)[2]
                        (count,) = records.COUNT.unpack_from(header, records.COUNT_OFFSET)
                        file.truncate(min(path.stat().st_size, records.HEADER_SIZE + count * size))
