"""The job's streams, descriptors and terminal are as they would be untraced, and its output is saved too."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import textwrap
import time

import psutil
import pytest

import kit
from kit.processes import descendants, kill_all
from tests.support import jobs

# Any Python that starts with RANK set gets channels of its own, so these jobs need no torch.
IN_TURN = f"for rank in 0 1; do RANK=$rank {sys.executable} job.py; echo between; done"
BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


def traced(folder, source, *command):
    (folder / "job.py").write_text("import os, signal, sys, time\n" + textwrap.dedent(source))
    options = "--no-stop", "--out", "run"
    return [*jobs.RANKTRACE, "run", *options, "--", *(command or (sys.executable, "job.py"))]


def both_ways(folder, words, **options):
    """The untraced and the traced result."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": folder, "env": BUFFERED, **options}
    return [subprocess.run(each, timeout=60, **options) for each in (words[words.index("--") + 1 :], words)]


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["apart", "together"])
def test_each_byte_goes_where_it_would_have_gone_and_into_its_ranks_log(tmp_path, stderr):
    source = """
        print("buffered, so it comes last")
        for number in range(2000):
            os.write(1 + number % 2, b"%s %d \\xff\\r" % (os.environ["RANK"].encode(), number))
        os.write(2, b"\\n")
    """
    words = traced(tmp_path, source, "sh", "-c", f"{IN_TURN}; RANK=2 {sys.executable} job.py > own 2>&1")

    plain, done = both_ways(tmp_path, words, stderr=stderr)

    assert done.stdout.startswith(plain.stdout + b"\n")
    assert done.stderr == plain.stderr
    for rank in (0, 1):
        log = (tmp_path / "run" / f"rank{rank}.log").read_bytes()
        assert (log.count(b"%d 1999 \xff\r" % rank), log.count(b"\xff")) == (1, 2000)
    assert (tmp_path / "own").read_bytes().count(b"\xff") == 2000


def test_ranks_that_print_in_turn_stay_in_turn_even_if_the_relay_falls_behind(tmp_path):
    source = """
        from _ranktrace.format.settings import Settings
        turns, relay = [os.pipe(), os.pipe()], os.getppid()
        rank = int(os.fork() == 0)
        Settings.from_environment().route_output(rank)
        for number in range(rank, 200, 2):
            if number:
                os.read(turns[rank][0], 1)
            os.write(1, b"%d\\n" % number)
            while number < 2 and not os.path.exists(f"run/rank{rank}.log"):
                time.sleep(0.01)
            if number == 2:
                time.sleep(0.2)
            if number in (2, 199):
                os.kill(relay, signal.SIGSTOP if number == 2 else signal.SIGCONT)
            os.write(turns[1 - rank][1], b".")
    """
    done = subprocess.run(traced(tmp_path, source), cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert done.stdout.splitlines()[:200] == [str(number) for number in range(200)]


def test_the_job_starts_with_what_the_launcher_was_given(tmp_path):
    source = """
        ignored = [number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN]
        added = [name for name in os.environ if name.startswith("PYTHON") and name != "PYTHONPATH"]
        facts = os.getpgrp(), os.getsid(0), ignored, signal.pthread_sigmask(signal.SIG_BLOCK, []), added
        print(facts, sys.stdin, sys.stderr, sorted(os.listdir("/dev/fd")), os.pread(int(sys.argv[1]), 9, 0), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
    """

    def as_a_shell_might():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        os.close(0)
        os.close(2)

    (tmp_path / "config").write_text("lr=1")
    with open(tmp_path / "config") as config:
        words = traced(tmp_path, source, sys.executable, "job.py", str(config.fileno()))
        plain, done = both_ways(tmp_path, words, pass_fds=[config.fileno()], preexec_fn=as_a_shell_might)

    assert plain.stdout.endswith(b"b'lr=1'\n")
    assert done.stdout.startswith(plain.stdout)
    assert done.returncode == plain.returncode == -signal.SIGTERM


def test_when_the_reader_has_gone_the_job_gets_the_error(tmp_path):
    source = """
        try:
            while True:
                os.write(1, b"line\\n")
        except BrokenPipeError:
            os.write(2, b"no reader\\n")
            sys.exit(7)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(traced(tmp_path, source), cwd=tmp_path, env=BUFFERED, **pipes) as launcher:
        try:
            assert launcher.stdout.readline() == b"line\n"
            launcher.stdout.close()

            assert (launcher.wait(60), launcher.stderr.read()) == (7, b"no reader\n")
        finally:
            launcher.kill()


def test_a_reader_that_never_reads_holds_up_neither_the_other_stream_nor_the_time_limit(tmp_path):
    command = "sh", "-c", "yes & sleep 0.5; echo heard >&2; wait"
    words = [*jobs.RANKTRACE, "run", "--out", "run", "--timeout", "2", "--", *command]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as launcher:
        try:
            jobs.wait_until((tmp_path / "run" / "verdict.json").exists, "the verdict is saved", timeout=30)
            assert jobs.survivors(tmp_path) == []
            out, err = launcher.communicate(timeout=30)
        finally:
            launcher.kill()

    assert err == b"heard\n"
    assert out.splitlines().count(b"y") == kit.load(tmp_path / "run").output(0).count("y") > 30_000


def test_a_message_waits_for_the_end_of_the_line_and_a_full_disk_loses_only_the_log(tmp_path):
    source = """
        os.write(2, b"half a ")
        time.sleep(1.5)
        os.write(2, b"line\\n")
    """
    words = traced(tmp_path, source, "sh", "-c", f"ln -s /dev/full run/rank1.log; RANK=1 {sys.executable} job.py")

    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    line, message = done.stderr.splitlines()
    assert (done.returncode, line) == (0, "half a line")
    assert message.endswith("rank1.log could not be written: No space left on device")


class Shell:
    """An interactive shell, on a terminal of its own."""

    def __init__(self, folder):
        self.screen = b""
        self.pid, self.terminal = pty.fork()
        if self.pid == 0:
            os.chdir(folder)
            for number in (signal.SIGINT, signal.SIGTSTP):
                signal.signal(number, signal.SIG_DFL)
            os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], {**BUFFERED, "HISTFILE": "", "PS1": "$ "})

    def resize(self, columns):
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def type(self, keys):
        os.write(self.terminal, keys.encode())

    def expect(self, text):
        while text.encode() not in self.screen:
            assert select.select([self.terminal], [], [], 30)[0], f"no {text!r} in {self.screen!r}"
            self.screen += os.read(self.terminal, 4096)
        self.screen = self.screen.partition(text.encode())[2]

    def close(self):
        kill_all([psutil.Process(self.pid)])
        os.waitpid(self.pid, 0)
        os.close(self.terminal)


def test_a_rank_has_the_terminal_with_its_size_its_keys_and_job_control(tmp_path):
    source = """
        import getpass, termios, tty
        print("size", os.get_terminal_size().columns, sys.stderr.isatty())
        print("got", input("name? "), getpass.getpass("secret? "))
        signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"now %d\\n" % os.get_terminal_size().columns))
        modes = termios.tcgetattr(1)
        tty.setcbreak(1)
        print("press a key")
        print("key", sys.stdin.read(1))
        termios.tcsetattr(1, termios.TCSANOW, modes)
        try:
            print("training")
            time.sleep(60)
        except KeyboardInterrupt:
            sys.exit(5)
    """
    traced(tmp_path, source)
    with contextlib.closing(Shell(tmp_path)) as shell:
        shell.resize(91)
        shell.type(f"RANK=1 {sys.executable} -c '{jobs.RANKTRACE[-1]}' run --no-stop --out run job.py\n")
        for shown, keys in [("size 91 True\r\nname? ", "ada\n"), ("secret? ", "hush\n"), ("got ada hush\r\n", "")]:
            shell.expect(shown)
            shell.type(keys)
        shell.expect("press a key\r\n")
        shell.resize(120)
        shell.expect("now 120\r\n")
        shell.type("k")
        shell.expect("key k\r\ntraining\r\n")

        shell.type("\x1a")
        shell.expect("Stopped")
        (rank,) = [each for each in descendants([psutil.Process(shell.pid)]) if each.cmdline()[1:] == ["job.py"]]
        jobs.wait_until(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank is suspended", timeout=10)
        shell.type("fg\n")
        jobs.wait_until(lambda: rank.status() != psutil.STATUS_STOPPED, "the rank goes on", timeout=10)
        time.sleep(0.2)
        shell.type("\x03")
        shell.expect("The run is in")
        shell.type("echo status $?\n")
        shell.expect("status 5")

    assert (tmp_path / "run" / "rank1.log").read_bytes().startswith(b"size 91 True\n")


def test_what_a_rank_had_buffered_is_printed_before_it_is_killed_for_a_deadlock(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "sys.stdout = open(1, 'w', closefd=False)\n"  # The fork server's own is unbuffered.
        "print('last words of', dist.get_rank())\n"
        "dist.recv(torch.ones(1), 1 - dist.get_rank())\n"
    )
    words = "run", "--out", "run", "--timeout", 60, "--ranks", 2, "train.py"
    with jobs.started(tmp_path, *words, forked=True, env={"PYTHONUNBUFFERED": ""}) as launcher:
        shown = launcher.communicate(timeout=90)[0]

    run = kit.load(tmp_path / "run")
    jobs.assert_ended_by_watcher(run)
    for rank in (0, 1):
        assert f"last words of {rank}\n" in shown
        assert f"last words of {rank}\n" in run.output(rank)
