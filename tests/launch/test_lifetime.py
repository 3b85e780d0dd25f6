"""However the launcher ends, no rank outlives it and the run stays readable."""

import json
import signal
import threading

import psutil
import pytest

import kit
from kit.api import execute
from kit.launch import output
from kit.launch.options import Options
from kit.launch.processes import is_alive
from tests import jobs


def run_words(*program):
    return "run", "--out", "run", "--timeout", jobs.DEADLINE_S, jobs.PLAIN, *program


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_ranks_that_ignore_signals_in_sessions_of_their_own_end_with_the_launcher(tmp_path, number):
    with jobs.started(tmp_path, *run_words("runs_for_ever", 2)) as launcher:
        jobs.read_until(launcher, "ready")
        assert len(jobs.survivors(tmp_path)) == 3
        helpers = psutil.Process(launcher.pid).children()
        assert helpers

        launcher.send_signal(number)
        launcher.communicate(timeout=60)  # The guardian shares the launcher's output, so this waits for it too.

    assert jobs.survivors(tmp_path) == []
    jobs.wait_until(lambda: not any(map(is_alive, helpers)), "the guardian, which has closed its output, is gone", timeout=10)
    assert launcher.returncode == (-number if number == signal.SIGKILL else 1)
    assert json.loads((tmp_path / "run" / "verdict.json").read_text())["outcome"] == "interrupted"
    run = kit.load(tmp_path / "run")
    assert (run.outcome, run.findings) == ("interrupted", [])
    assert run._recording.attempt.traces[0].recorded >= 2


def test_the_stop_event_interrupts_and_progress_names_each_rank(tmp_path):
    stop, seen = threading.Event(), []

    def show(progress):
        seen[:] = progress.ranks
        if [rank.state for rank in seen] == ["waiting", "running"] and seen[0].collectives == 3:
            stop.set()

    options = Options.checked(script=jobs.PLAIN, args=["slow_rank", 2], out=tmp_path / "run", cwd=tmp_path, timeout=120)
    run = execute(options, show, stop)

    assert run.outcome == "interrupted"
    assert jobs.survivors(tmp_path) == []


def test_a_stall_is_shown_with_the_slow_ranks_stack_and_leaves_no_finding(tmp_path):
    with jobs.started(tmp_path, *run_words("slow_rank", 2)) as launcher:
        shown = jobs.read_until(launcher, "the run goes on")
        (tmp_path / "go").touch()
        launcher.communicate(timeout=60)

    assert "2 ranks on CPU with Gloo" in shown
    assert "stall: rank 0 waits for rank 1" in shown
    assert "time.sleep(0.05)" in shown or 'os.path.exists("go")' in shown
    assert launcher.returncode == 0
    assert kit.load(tmp_path / "run").findings == []


def test_the_time_limit_ends_a_script_and_what_it_started(tmp_path):
    (tmp_path / "wait.py").write_text("import subprocess; subprocess.run(['sleep', '100'], start_new_session=True)")

    run = jobs.run(tmp_path, "wait.py", timeout=1)

    assert (run.outcome, run.findings[0].kind) == ("timeout", "timeout")


def test_a_log_is_capped_and_keeps_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "LOG_LIMIT", 100_000)
    (tmp_path / "chatty.py").write_text("for number in range(100_000): print('line', number)")

    run = jobs.run(tmp_path, "chatty.py")

    assert sum(log.stat().st_size for log in run.folder.glob("*.log")) < 400_000
    assert run.output(0).endswith("line 99999\n")
