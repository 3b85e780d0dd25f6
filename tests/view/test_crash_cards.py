"""The report of a crash shows the process that failed, though that may be no rank, or one that left no trace."""

import html
import re

import pytest

import kit
from tests.support import jobs
from tests.support.paths import FIXTURES


def cards_and_output(run, tmp_path):
    page = run.report(tmp_path / "report.html").read_text()
    evidence = page.partition('<h2 id="evidence">')[2].partition("<h2")[0]
    cards = [html.unescape(re.sub("<.*?>", "", each)) for each in re.split('<div class="rt-stack[ "].*?>', evidence)]
    return cards[1:], "".join(re.findall('<details class="rt-output" open>(.*?)</details>', page, re.DOTALL))


@pytest.mark.parametrize(
    ("fault", "who", "what", "line", "printed"),
    [
        ("raises before joining", "rank 1", "raised ValueError", 'raise ValueError("no shard")', "no shard"),
        ("killed before joining", "the script", "raised ProcessExited", "mp.start_processes(", "process 1 terminated"),
        ("killed", "rank 1", "was killed by SIGKILL", "work", "SIGKILL"),
        ("parent meanwhile", "the script", "raised KeyError", 'raise KeyError("no checkpoint")', "no checkpoint"),
        ("parent afterwards", "the script", "raised KeyError", 'raise KeyError("no checkpoint")', "no checkpoint"),
    ],
)
def test_the_first_card_is_of_the_process_that_failed(tmp_path, fault, who, what, line, printed):
    run = jobs.run(tmp_path, jobs.PROGRAMS / "spawns.py", "fork", fault)

    (first, *others), output = cards_and_output(run, tmp_path)

    assert run.findings[0].headline.startswith(f"crash: {who} {what}")
    assert run.findings[0].places
    assert first.strip().startswith(f"{who}: {what}") and line in first
    assert others and not any(what in card for card in others)
    assert printed in output
    assert what in run.explore()._repr_mimebundle_()["text/html"]


def test_a_log_gives_the_card_its_traceback(tmp_path):
    (card,), _ = cards_and_output(kit.load(FIXTURES / "gloo-logs/spawn.out"), tmp_path)

    assert "rank 1: raised ValueError" in card and "job.py:21" in card
