"""Reads the examples from docs/findings.md, and runs them as real ranks.

An example is a `### KIND` section with three code blocks: the failing script, a console block with the commands and
the verdict that the last one prints, and the mend. That is a diff of the script, or a command to run afterwards.
"""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

import psutil

import kit
from kit import cli
from kit.processes import descendants, kill_all
from tests.support import jobs
from tests.support.fork_ranks import free_port
from tests.support.paths import ROOT

_ROOT = ROOT
PAGE = _ROOT / "docs" / "findings.md"
_CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Times, a log's line numbers, and the folder that the example ran in.
_VARYING = re.compile(r"\d+ ms|\d+%|(?<=waited in )\d+|\d+ lines|job\.log:\d+|/\S+(?=/run`)")


@dataclass(frozen=True)
class Example:
    kind: str
    script: str
    console: str
    mend_language: str
    mend: str

    @property
    def commands(self):
        return re.findall(r"^\$ (.*)", self.console, re.MULTILINE)

    @property
    def output(self):
        return re.sub(r"^\$ .*\n", "", self.console, flags=re.MULTILINE).strip()

    def run_failing(self, folder):
        return _run(folder / "failing", self.script, self.commands)

    def run_mended(self, folder):
        """After `run_failing`, in the same folder."""
        if self.mend_language == "sh":
            return _last_verdict(folder / "failing", self.mend.splitlines())
        return _run(folder / "mended", _patched(self.script, self.mend), ["ranktrace run --ranks 2 train.py"])


def steady(output):
    """The text, without what differs from run to run."""
    return _VARYING.sub("_", str(output))


def read_examples():
    examples = []
    for kind, section in re.findall(r"^### (\w+)\n(.*?)(?=^##|\Z)", PAGE.read_text(), re.MULTILINE | re.DOTALL):
        (_, script), (_, console), mend = _CODE_BLOCK.findall(section)
        examples.append(Example(kind, script, console, *mend))
    return examples


def _run(folder, script, commands):
    """Beside the script go the shared modules, each of which has its name in a comment on its first line."""
    folder.mkdir()
    (folder / "train.py").write_text(script)
    for _, code in _CODE_BLOCK.findall(PAGE.read_text()):
        if name := re.match(r"# (\w+\.py)\n", code):
            (folder / name[1]).write_text(code)
    return _last_verdict(folder, commands)


def _patched(script, diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert script.count(before) == 1, f"the diff must fit one place in the script:\n{diff}"
    return script.replace(before, after)


def _last_verdict(folder, commands):
    """The last command runs in this process, which is quicker and gives the verdict as an object."""
    *earlier, last = commands
    if earlier:
        _run_in_shell(folder, earlier)
    match shlex.split(last):
        case ["ranktrace", "diagnose", *paths]:
            return kit.load(*(folder / path for path in paths)).verdict
        case ["ranktrace", "run", *words]:
            given = cli.run.make_context("run", words).params
            options = {name: given[name] for name in ("ranks", "patience", "timeout") if given[name]}
            return jobs.run(folder, *given["target"], **options).verdict
    raise ValueError(f"an example ends with ranktrace run or ranktrace diagnose, not with: {last}")


def _run_in_shell(folder, commands):
    """As typed, except that ranktrace forks its ranks from the tests' server, and that the port is a free one."""
    server = jobs.fork_server().fileno()
    main = f"import sys; sys.path.append({str(_ROOT)!r}); from tests.support.fork_server import use_server; "
    main += f"use_server({server}); {jobs.RANKTRACE[-1]}"
    script = [
        f'ranktrace() {{ {shlex.join([sys.executable, "-c", main])} "$@"; }}',
        f'torchrun() {{ {shlex.quote(sys.executable)} -m torch.distributed.run "$@"; }}',
        re.sub(r"MASTER_PORT=\d+", f"MASTER_PORT={free_port()}", "\n".join(commands)),
    ]
    with subprocess.Popen(["bash", "-c", "\n".join(script)], cwd=folder, pass_fds=[server]) as shell:
        try:
            shell.wait(jobs.DEADLINE_S)
        except BaseException:
            kill_all(descendants([psutil.Process(shell.pid)]))
            raise
    assert jobs.survivors(folder) == [], "processes outlived the job"
