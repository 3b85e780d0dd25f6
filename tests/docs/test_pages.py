"""The docs point only to pages, headings and options that exist."""

import re

import pytest

from kit.cli import cli
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "tests/standin_gpu/README.md"]
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
# Those of other programs, and the examples of a script's secrets.
NOT_OURS = re.compile(r"--nnodes|--cap-add|.*(key|token|password)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def options_of(command):
    """Each option's names, with the number of values that it takes."""
    options = [each for each in command.params if each.param_type_name == "option"]
    return {"--help": 0} | {name: 0 if each.is_flag else each.nargs for each in options for name in each.opts}


def unknown_in(name, words):
    """What `ranktrace NAME WORDS...` would not understand. A script's, a launcher's or JupyterLab's options pass."""
    if name not in cli.commands:
        return [name]
    command, unknown, words = cli.commands[name], [], list(words)
    options, settings = options_of(command), command.context_settings
    while words and not settings.get("ignore_unknown_options"):
        word = words.pop(0)
        if word in options:
            del words[: options[word]]
        elif re.match(r"--?\w", word):
            unknown.append(word)
        elif settings.get("allow_interspersed_args") is False:
            break
    return unknown


@each_page
def test_every_relative_link_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}

    assert set((ROOT / "docs").glob("*.md")) - linked == set()


@each_page
def test_every_command_and_its_options_exist(page):
    pattern = r"(?:^|`|srun |\$ )ranktrace ([a-z]+)([^`#\n]*)"
    blocks = re.findall(r"^ *```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    commands = re.findall(pattern, "\n".join([*blocks, *re.findall(r"`[^`]+`", prose(page))]), re.MULTILINE)

    assert [word for name, rest in commands for word in unknown_in(name, re.findall(r"[^\s\[\]]+", rest))] == []


@each_page
def test_every_option_that_is_named_by_itself_exists(page):
    ours = {name for command in cli.commands.values() for name in options_of(command)}
    named = re.findall(r"`(--[a-z-]+)[ `]", prose(page))

    assert [name for name in named if name not in ours and not NOT_OURS.fullmatch(name)] == []


def test_every_option_of_run_is_documented():
    named = set(re.findall(r"^\| `(--[a-z-]+)", prose(ROOT / "docs/running.md"), re.MULTILINE))

    assert named == options_of(cli.commands["run"]).keys() - {"--help"}
