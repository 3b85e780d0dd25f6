"""A display that takes text gets all that rank 0 prints, and no rank puts terminal codes in ranktrace's lines."""

import io
import sys
import time
from contextlib import closing

from kit.api import execute
from kit.launch.display.console import Console
from kit.launch.display.progress import Activity, Progress, RankProgress
from kit.launch.options import Options
from kit.launch.process import inbox

TELL = "from _ranktrace.format.settings import ProbeMessage, Settings\ntell = Settings.from_environment().tell\n"


def watch(folder, script, show):
    (folder / "train.py").write_text(script)
    return execute(Options.checked(script="train.py", out=folder / "run", cwd=folder, timeout=60), show)


def test_every_line_arrives_although_the_display_is_slow_and_little_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "_BACKLOG", 20_000)
    shown = []

    def show(progress):
        shown.append(progress.output)
        time.sleep(0.05)

    watch(tmp_path, "for number in range(20_000): print('row', number, 'é' * 20)", show)

    assert "".join(shown).splitlines() == [f"row {number} {'é' * 20}" for number in range(20_000)]
    assert max(map(len, shown)) < 200_000


def test_every_message_arrives_once_and_without_terminal_codes(tmp_path):
    messages = []
    script = TELL + "for number in range(1200): tell(ProbeMessage.NOTE, f'note \\x1b[2J{number // 2}')"

    watch(tmp_path, script, lambda progress: messages.extend(progress.messages))

    assert messages == [f"note {number}" for number in range(600)]


def test_a_hook_cannot_put_terminal_codes_in_the_status_line(capsys):
    rank = RankProgress(0, 1, 2, "on\x1b]0;title\x07_step\n", 3, Activity.RUNNING)

    with closing(Console()) as console:
        console(Progress(5.0, [rank], output="\x1b[32mgreen\x1b[0m\n"))

    shown = capsys.readouterr()
    assert shown.out == "\x1b[32mgreen\x1b[0m\n"
    assert shown.err == "ranktrace: rank 0: epoch 1 step 2 on_step\n"


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)

    with closing(Console()) as console:
        console(Progress(0.0, output="é\n"))

    assert terminal.buffer.getvalue() == b"\\xe9\n"
