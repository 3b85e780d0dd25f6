"""One run from start to end: claim a folder, start the job, watch it, end it, and write the verdict."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait

from ..diagnose.diagnosis import Diagnosis
from ..diagnose.kept import saved_finding
from ..errors import RanktraceError
from ..format import files
from ..format.launch import Launch, Outcome, Proof
from ..format.settings import ProbeMessage, Settings
from ..frameworks.purposes import classify_stack
from ..sources.run_folder import FolderReader
from .claim import claim_folder
from .command import check_environment, describe_hardware, job_command, job_environment
from .doorbell import Doorbell
from .folder import space_for_verdict, trim_traces, verdict_version, write_verdict
from .guardian import Guardian, JobOrder
from .identity import identify, scheduler_job
from .interruption import SIGNAL_SPREAD_S, Interruption
from .job_secrets import JobSecrets
from .live_audit import LiveAudit
from .node import NodeLock
from .notices import StopNotice
from .options import Options
from .output import Output
from .progress import Progress
from .ranks import RankProcesses
from .reading import BUSY_PAUSE_S
from .record import LaunchRecord
from .signals import Signals
from .stack_dumps import record_fatal_stack
from .watcher import Watcher

CAP_VARIABLE = "RANKTRACE_CAP"


@dataclass(frozen=True)
class Finished:
    diagnosis: Diagnosis
    signal: signal.Signals | None  # the one that told the launcher to end, if any did
    exit_status: int  # of `ranktrace run`

    def raise_signal(self) -> None:
        """Let the calling program have the signal that was held back while the job was being ended."""
        if self.signal is signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            signal.raise_signal(self.signal)


def run_job(
    options: Options, show: Callable[[Progress], None] | None = None, stop: threading.Event | None = None
) -> Finished:
    """Run to the end, calling `show` two to ten times a second. Setting `stop`, from any thread, kills the job."""
    capacity = os.environ.get(CAP_VARIABLE, str(files.RING_CAPACITY))
    if not capacity.isdecimal() or int(capacity) < 1000:
        raise RanktraceError(f"{CAP_VARIABLE} must be a whole number of records, 1000 or more, not {capacity!r}")
    check_environment(options)
    with contextlib.closing(Doorbell()) as doorbell, Signals(doorbell.ring) as signals:
        return _Launcher(options, int(capacity), doorbell, signals, show, stop or threading.Event()).run()


class _Launcher:
    def __init__(
        self,
        options: Options,
        capacity: int,
        doorbell: Doorbell,
        signals: Signals,
        show: Callable[[Progress], None] | None,
        stop: threading.Event,
    ) -> None:
        self._options, self._doorbell, self._signals, self._show, self._stop = options, doorbell, signals, show, stop
        self._began = time.monotonic()
        self._secrets = JobSecrets(options)
        identity = identify(options)
        folder = self._folder = claim_folder(options, identity)
        launch = self._launch = _new_launch(options, identity.restart)
        record = self._record = LaunchRecord(folder, launch)
        record.save()
        if options.out and str(folder) != os.path.abspath(options.out):
            record.say(f"{options.out} is in use, so this run goes to {folder.name}")
        self._reader = FolderReader([folder], classify_stack, launch)
        self._interruption = Interruption(record, options.stop)
        self._node = NodeLock(folder, launch, options, is_shared=bool(identity.job))
        self._output = Output(folder, launch.id, doorbell.ring)
        self._guardian = self._start(capacity)
        self._ranks = RankProcesses(folder, launch.id, self._guardian.process.pid)
        self._watcher = Watcher(record, options, self._reader, self._node, self._ranks, LiveAudit(record, capacity))
        self._was_signalled = False
        self._reported: tuple[object, ...] = ()

    def _start(self, capacity: int) -> Guardian:
        options, output = self._options, self._output
        settings = Settings(
            str(self._folder), self._launch.id, output.socket_path, options.fix, options.ranks, options.device, capacity
        )
        try:
            environment = job_environment(options, settings, output.job_pipe)
            order = JobOrder(job_command(options), str(options.cwd), environment, settings, self._signals.ignored)
            return Guardian(order, output.job_pipe)
        except OSError as error:
            output.close()
            self._node.close()
            raise RanktraceError(f"cannot start the job: {error.strerror}") from None
        finally:
            os.close(output.job_pipe)

    def run(self) -> Finished:
        must_kill = True
        try:
            with space_for_verdict(self._folder, self._launch.id):
                try:
                    must_kill = self._watch()
                except BaseException:
                    self._record.mark_stopped(Outcome.INTERRUPTED)
                    raise
                finally:
                    self._end(must_kill)
            diagnosis = self._conclude()
        finally:
            self._guardian.reap()
        late = next((caught.number for caught in self._signals.take() if caught.is_ending), None)
        return Finished(diagnosis, self._interruption.signal or late, self._exit_status(diagnosis))

    def _watch(self) -> bool:
        """Whether what is left of the job is to be killed."""
        guardian, watcher = self._guardian, self._watcher
        while True:
            is_busy = self._output.is_flowing or self._was_signalled or guardian.state.status is not None
            pause = min(watcher.pause, BUSY_PAUSE_S) if is_busy else watcher.pause
            wait([guardian.fileno(), self._doorbell.fileno()], 0 if self._record.has_messages else pause)
            self._doorbell.answer()
            guardian.catch_up()
            self._output.job_pid = guardian.state.pid
            if guardian.state.is_empty and guardian.state.status and scheduler_job() and not self._was_signalled:
                time.sleep(SIGNAL_SPREAD_S)  # The signal that ended the job may still be on its way here.
            self._pass_on_signals()
            self._report()
            if self._stop.is_set() or self._interruption.is_overdue:
                self._record.mark_stopped(Outcome.INTERRUPTED)
                return True
            notice = watcher.finish() if guardian.state.is_empty else watcher.look(self._status_that_counts())
            if notice and self._options.stop:
                self._record_stop(notice)
                return True
            if guardian.state.is_empty or (notice and not self._report_instead(notice.proof)):
                return False

    def _pass_on_signals(self) -> None:
        for caught in self._signals.take():
            is_first_ending = caught.is_ending and not self._interruption.signal
            if caught.is_ending:
                self._interruption.add(caught)
            self._guardian.pass_on(caught)
            self._was_signalled |= caught.number is not signal.SIGCONT
            if is_first_ending and self._node.is_held and scheduler_job() and not self._guardian.state.is_empty:
                self._save_verdict_so_far()  # The scheduler's SIGKILL would leave no process to write it.

    def _status_that_counts(self) -> int | None:
        """Once the first process has ended, the rest are leftovers. Ranks that are saving their state are not."""
        state = self._guardian.state
        died_alone = state.signalled_alone and state.status == -state.signalled_alone
        is_waited_for = not self._options.stop or (self._was_signalled and not died_alone)
        return None if is_waited_for and self._ranks.alive else state.status

    def _record_stop(self, notice: StopNotice) -> None:
        if notice.proof.outcome is not Outcome.COMPLETED and not self._launch.stopped:
            self._launch.proof = notice.proof
            self._record.mark_stopped(notice.proof.outcome, notice.local_time)

    def _report_instead(self, proof: Proof) -> bool:
        """What --no-stop does with a reason to stop. False if the job is over, but for its leftovers."""
        if proof.outcome is Outcome.TIMEOUT:
            self._record.say(f"the time limit of {self._options.timeout:g} s has passed, and the run goes on")
            return True
        if not proof.trace:
            return False
        if (proof.outcome, proof.trace, proof.blocked) == self._reported:
            return True
        self._reported = proof.outcome, proof.trace, proof.blocked
        if proof.outcome is Outcome.STALLED and proof.finding:
            self._record.say(f"--patience has run out, and the run goes on\n{saved_finding(proof.finding)}")
            return True
        self._launch.proof = proof
        self._record.save()
        if diagnosis := self._save_verdict_so_far():
            self._record.say(f"the job is left running, and its verdict is in {self._folder / files.VERDICT_FILE}")
            self._report(str(diagnosis.verdict))
        return True

    def _save_verdict_so_far(self) -> Diagnosis | None:
        try:
            return self._save_verdict()
        except Exception as error:  # The job is still running, and must not end for this.
            self._record.say(f"there is no verdict yet: {type(error).__name__}: {error}")
            return None

    def _save_verdict(self) -> Diagnosis:
        before = verdict_version(self._folder)
        diagnosis = Diagnosis(self._folder, self._reader.read())
        verdict = diagnosis.verdict
        is_final = all(launch.ended for launch in diagnosis.recording.latest_launches)
        # Another launcher that wrote one meanwhile may have seen more.
        if is_final or verdict_version(self._folder) == before:
            try:
                write_verdict(self._folder, verdict)
            except OSError as error:
                self._record.say(f"{files.VERDICT_FILE} could not be written: {error.strerror}")
        return diagnosis

    def _end(self, must_kill: bool) -> None:
        self._launch.status = self._guardian.state.status
        if must_kill:
            self._guardian.end_job(list(self._ranks.alive.values()))
        self._guardian.dismiss()
        self._output.close(job_goes_on=not must_kill and not self._guardian.state.is_empty)
        self._watcher.close()
        self._launch.ended = time.time_ns()
        self._record.save()

    def _conclude(self) -> Diagnosis:
        self._report()
        traces = self._reader.read(tail=0, values=False, only={self._launch.id}).traces
        for trace in traces:
            record_fatal_stack(self._folder, trace)
        if printed := self._secrets.printed(self._folder, self._launch.id, {trace.rank for trace in traces}):
            self._launch.printed_secrets = printed
            self._record.save()
        # A command may have ranks on other hosts that are not quite dead yet.
        if self._options.script and (self._options.stop or self._guardian.state.is_empty):
            trim_traces(self._folder, self._launch.id)
        diagnosis = self._save_verdict()
        self._report()
        return diagnosis

    def _exit_status(self, diagnosis: Diagnosis) -> int:
        """A scheduler that has signalled a job goes by its status, so that status is the job's own."""
        status = self._launch.status
        if self._was_signalled and scheduler_job() and status is not None:
            return status if status >= 0 else 128 - status
        return 0 if diagnosis.verdict.ok else 1

    def _report(self, verdict: str = "") -> None:
        text, messages = self._output.take()
        for kind, message in messages:
            if kind is ProbeMessage.BLOCKED:
                self._watcher.reader.hurry()
            elif kind is ProbeMessage.NOTE:
                self._record.note(message)
            else:
                self._record.fault(message)
        elapsed = time.monotonic() - self._began
        progress = Progress(elapsed, self._watcher.progress, text, self._record.take_messages(), verdict)
        if self._show:
            self._show(progress)


def _new_launch(options: Options, restart: int) -> Launch:
    return Launch(
        id=secrets.token_hex(4),
        command=options.reproduction(),
        script=options.script or "",
        cwd=str(options.cwd),
        fix=options.fix,
        ranks=options.ranks,
        hardware=describe_hardware(),
        restart=restart,
        started=time.time_ns(),
    )
