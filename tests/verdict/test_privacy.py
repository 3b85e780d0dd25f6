import shlex

import pytest

from kit.verdict.privacy import scrub, scrub_command, scrub_output


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("", ""),
        ('File "/home/ada/x.py", line 3', 'File "~/x.py", line 3'),
        ("/Users/grace.hopper/x and /root/y, in /root.", "~/x and ~/y, in ~."),
        ("--data=/mnt/nfs/home/ada/set -I/home/ada/include", "--data=~/set -I~/include"),
        ("file:///home/ada/x", "file://~/x"),
        (r"C:\Users\ada\x.py", r"~\x.py"),
        ("/home/\x1b[1mada\x1b[0m/x", "~/x"),
        ("a\udc80b\x00c", "a\ufffdb\ufffdc"),
    ],
)
def test_scrub(text, shown):
    assert scrub(text) == shown


@pytest.mark.parametrize("text", ["wins/home/mean", "tree/root", "/rootfs/x", "https://example.org/home/page", "LR=3"])
def test_text_that_only_looks_private_is_kept(text):
    assert scrub(text) == text


def test_an_unusual_home_and_this_process_s_secrets_are_hidden(monkeypatch):
    monkeypatch.setenv("HOME", "/scratch/u17")
    monkeypatch.setenv("EXAMPLE_API_KEY", "made-up-value")

    assert scrub("/scratch/u17/x /scratch/u170 made-up-value") == "~/x /scratch/u170 <hidden>"


@pytest.mark.parametrize(
    "text",
    [
        "MY_SETTING=two private words",
        "with MY_SETTING=private on",
        "{'MY_SETTING': 'private'}",
        "environ({'a': 'private'})",
    ],
)
def test_printed_variables_lose_their_values(text):
    assert "private" not in scrub_output(text)


def test_a_command_keeps_its_quoting_and_loses_what_is_private():
    command = ["env", "MY_SETTING=a b", "python", "/home/ada/my work/t.py", "--lr=3", "--api-key", "k", "--hf-token=k"]

    shown = scrub_command(command)

    assert " ~/'my work/t.py' " in shown
    assert shlex.split(shown) == [
        *("env", "MY_SETTING=<hidden>", "python", "~/my work/t.py"),
        *("--lr=3", "--api-key", "<hidden>", "--hf-token=<hidden>"),
    ]
