"""One run from start to end: claim a folder, start the job, watch it, end it, and write the verdict."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import RanktraceError
from ..format import files
from ..format.launch import Launch, Outcome, Proof
from ..format.settings import Settings
from ..model.recording import Recording
from .command import check_environment, describe_hardware, job_command, job_environment
from .folder import claim_folder, space_for_verdict, trim_traces, write_launch, write_verdict
from .guardian import Guardian
from .options import Options
from .output import Output
from .progress import Progress
from .watcher import Watcher

CAP_VARIABLE = "RANKTRACE_CAP"
_POLL_S = 0.05
_CALM_POLL_S = 0.1  # Each waking takes a core from a rank.
_GRACE_S = 3.0
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # SLURM warns of a time limit with these.


def run_job(options: Options, show: Callable[[Progress], None], stop: threading.Event) -> tuple[Path, Recording]:
    capacity = os.environ.get(CAP_VARIABLE, str(files.RING_CAPACITY))
    if not capacity.isdecimal() or int(capacity) < 1000:
        raise RanktraceError(f"{CAP_VARIABLE} must be a whole number of records, 1000 or more, not {capacity!r}")
    check_environment(options)
    job = Job(options, claim_folder(options), int(capacity), show, stop)
    return job.folder, job.run()


class Job:
    def __init__(
        self, options: Options, folder: Path, capacity: int, show: Callable[[Progress], None], stop: threading.Event
    ) -> None:
        self.folder, self._options, self._capacity, self._show, self._stop = folder, options, capacity, show, stop
        self._launch = Launch(
            id=secrets.token_hex(4),
            command=options.reproduction(),
            script=options.script or "",
            cwd=str(options.cwd),
            fix=options.fix,
            ranks=options.ranks,
            hardware=describe_hardware(),
            started=time.time_ns(),
        )
        self._watcher = Watcher(folder, self._launch, options, capacity)
        self._began = time.monotonic()
        self._signals: list[int] = []

    def run(self) -> Recording:
        launch, options = self._launch, self._options
        write_launch(self.folder, launch)
        if options.out and self.folder != Path(os.path.abspath(options.out)):
            self._watcher.messages.append(f"{options.out} is in use, so this run goes to {self.folder.name}")
        with self._catching_signals():
            self._output = Output(self.folder, launch.id)
            try:
                with space_for_verdict(self.folder, launch.id):
                    self._run_guarded()
            finally:
                self._output.close()
                launch.ended = time.time_ns()
                self._collect_messages()
                write_launch(self.folder, launch)
            self._watcher.record_endings()
            if options.script:  # A command may have ranks on other hosts that are not quite dead yet.
                trim_traces(self.folder, launch.id)
            recording = self._watcher.reader.read()
            try:
                write_verdict(self.folder, recording)
            except OSError as error:
                self._watcher.messages.append(f"{files.VERDICT_FILE} could not be written: {error.strerror}")
            self._report()
        return recording

    def _run_guarded(self) -> None:
        launch, options, output = self._launch, self._options, self._output
        settings = Settings(
            str(self.folder), launch.id, output.socket_path, options.fix, options.ranks, options.device, self._capacity
        )
        try:
            environment = job_environment(options, settings)
            guardian = Guardian(job_command(options), options.cwd, environment, output.job_pipe, settings)
        finally:
            os.close(output.job_pipe)
        self._watcher.guardian_pid = guardian.process.pid
        outcome: Outcome | None = Outcome.INTERRUPTED
        try:
            outcome = self._watch(guardian)
        finally:
            launch.status = guardian.status
            if outcome:
                launch.stopped, launch.stopped_at = outcome, time.time_ns()
                write_launch(self.folder, launch)
            if outcome == "interrupted" and self._signals and not self._watcher.is_waiting:
                self._let_job_finish(guardian)
            guardian.end_job(list(self._watcher.processes.values()))

    def _watch(self, guardian: Guardian) -> Outcome | None:
        """The outcome for which the job must be stopped, or nothing once it has ended by itself."""
        while True:
            guardian.poll(_POLL_S if self._watcher.is_waiting else _CALM_POLL_S)
            self._output.job_pid = guardian.pid
            for number in set(self._signals).intersection(_PASSED_SIGNALS):
                self._signals.remove(number)
                guardian.signal_job(number)
            if self._signals or self._stop.is_set():
                return Outcome.INTERRUPTED
            proof = self._look(guardian.status)
            self._report()
            if proof and proof.outcome is not Outcome.COMPLETED:
                self._launch.proof = proof
                return proof.outcome
            if proof or guardian.is_empty:
                return None

    def _look(self, status: int | None) -> Proof | None:
        try:
            return self._watcher.look(time.monotonic() - self._began, status)
        except Exception as error:  # A fault in the watcher, or a folder that was removed, must not end the training.
            self._note("fault", f"the watcher failed: {type(error).__name__}: {error}")
            return None

    def _let_job_finish(self, guardian: Guardian) -> None:
        """Pass the signal on, so that the script can save its state. A second signal cuts this short."""
        guardian.signal_job(self._signals[0])
        deadline = time.monotonic() + _GRACE_S
        with contextlib.suppress(RanktraceError):
            while not guardian.is_empty and len(self._signals) == 1 and time.monotonic() < deadline:
                guardian.poll(_POLL_S)

    def _note(self, kind: str, text: str) -> None:
        known = self._launch.notes if kind == "note" else self._launch.probe_faults
        if text not in known and len(known) < 20:
            known.append(text)
            self._watcher.messages.append(text if kind == "note" else f"the trace will be incomplete: {text}")
            write_launch(self.folder, self._launch)

    def _collect_messages(self) -> None:
        for kind, text in self._output.take_messages():
            self._note(kind, text)

    def _report(self) -> None:
        self._collect_messages()
        messages, self._watcher.messages = self._watcher.messages, []
        self._show(Progress(time.monotonic() - self._began, self._watcher.progress, self._output.take_text(), messages))

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Signals are noted and acted on between polls, so that none can interrupt the reaping."""
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING_SIGNALS + _PASSED_SIGNALS:
                handler = signal.getsignal(number)
                if handler is not None and (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # nohup stays nohup
                    previous[number] = signal.signal(number, lambda number, _: self._signals.append(number))
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
