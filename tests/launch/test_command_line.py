"""The command as a user meets it: bad input, odd input, and exit statuses."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kit
from kit import cli
from tests.support import jobs


def ranktrace(folder, *words):
    command = [*jobs.RANKTRACE, *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, errors="surrogateescape", timeout=jobs.DEADLINE_S)


NO_HOME = "~no-such-user/x"


@pytest.fixture
def ranktrace_here(tmp_path, monkeypatch, capsys):
    """The command, without the time that it takes to start."""

    def call(*words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["ranktrace", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        return subprocess.CompletedProcess(words, exited.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def healthy_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    (folder / "go").touch()
    return jobs.run(folder, jobs.PLAIN, "slow_rank", 2).folder


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run", "name a script"),
        ("run missing.py", "missing.py does not exist"),
        ("run -- no-such-launcher x", "no-such-launcher was not found"),
        ("run --ranks 0 ok.py", "ranks must be"),
        ("run --ranks two ok.py", "--ranks"),
        ("run --patience nan ok.py", "patience must be"),
        ("run --device tpu ok.py", "--device"),
        ("run --fxi ok.py", "--fxi"),
        ("run --python nowhere ok.py", "'nowhere' is not an executable"),
        ("run --python false ok.py", "cannot use"),
        ("run --ranks 2 -- python ok.py", "go with a script"),
        ("run --out used ok.py", "used is not empty"),
        ("run --out ok.py ok.py", "cannot create the run folder"),
        (f"run {NO_HOME}", "does not exist"),
        (f"run --python {NO_HOME} ok.py", "is not an executable"),
        (f"run {'x' * 300}.py", "does not exist"),
        ("run \x1b[2Jmissing.py", "the script missing.py does not exist"),
        ("diagnose missing", "does not exist"),
        ("diagnose used", "neither a run folder nor"),
        ("report used used used -o page.html", "one run or two"),
        ("export ok.py -o trace.json", "is a file"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(tmp_path, ranktrace_here, words, cause):
    (tmp_path / "ok.py").touch()
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "notes.txt").write_text("mine")

    done = ranktrace_here(*words.split())

    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes.txt", "ok.py", "used"]


@pytest.mark.parametrize(
    "words", ["diagnose", "report {run} -o", "export {run} -o", "demo 01 --out", "run -- true", "report -o page.html"]
)
def test_the_home_of_an_unknown_user_is_refused(tmp_path, ranktrace_here, healthy_run, words):
    (tmp_path / NO_HOME).parent.touch()  # As in a shell, the path may be taken literally. This makes that fail too.
    words = [word.format(run=healthy_run) for word in words.split()]

    done = ranktrace_here(*(["run", "--out", NO_HOME, *words[1:]] if words[0] == "run" else [*words, NO_HOME]))

    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


@pytest.mark.parametrize("name", ["script", "out", "python", "cwd"])
@pytest.mark.parametrize("path", [NO_HOME, "a\0b", b"bytes", 3])
def test_a_bad_path_is_refused_from_python_too(tmp_path, monkeypatch, name, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / NO_HOME).parent.touch()

    with pytest.raises(kit.RanktraceError):
        kit.run(**{"script": jobs.PLAIN, name: path}, quiet=True)


def test_the_launcher_reads_no_huge_file_whole(tmp_path, healthy_run):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))"
    os.truncate(shutil.copytree(healthy_run, tmp_path / "used") / "run.json", 3 << 30)
    with jobs.started(tmp_path, "run", "--out", "used", "--", "true", env={"NODE_RANK": "1"}, prelude=limit) as joiner:
        assert "used is not empty" in joiner.communicate(timeout=60)[0]

    (tmp_path / "train.py").write_text(
        "import glob, os, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "(dump,) = glob.glob('run/trace/*.faulthandler')\n"
        "os.truncate(dump, 3 << 30)\n"
    )
    with jobs.started(tmp_path, "run", "--out", "run", "train.py", forked=True, prelude=limit) as launcher:
        shown = launcher.communicate(timeout=jobs.DEADLINE_S)[0]

    assert "Traceback" not in shown
    assert "The run is in" in shown


def test_the_public_names_are_there():
    assert (kit.Verdict.__name__, kit.Finding.__name__) == ("Verdict", "Finding")
    assert issubclass(kit.SafeLoggingError, RuntimeError)


def test_cuda_without_a_gpu_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    with pytest.raises(kit.RanktraceError, match="needs a GPU"):
        kit.run(jobs.PLAIN, device="cuda", out=tmp_path / "run", quiet=True)


def test_odd_paths_encodings_and_output(tmp_path):
    folder = tmp_path / "my données $HOME"
    folder.mkdir()
    lines = [
        "import os, sys, torch.distributed as dist",
        "dist.init_process_group('gloo')",
        "os.write(1, b'raw \\xff\\xfe ' + sys.argv[1].encode() + b'\\n')",
        "dist.barrier() if dist.get_rank() else dist.all_gather_object([0, 0], 'é')",
    ]
    (folder / "entraîne moi.py").write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    done = ranktrace(folder, "run", "--out", "é run", "--ranks", 2, "entraîne moi.py", "--fix;$(x)")

    jobs.assert_ended_by_watcher(kit.load(folder / "é run"))
    assert done.returncode == 1
    assert f"entraîne moi.py:4  {lines[3]}" in done.stdout
    assert done.stdout.count("raw \udcff\udcfe --fix;$(x)\n") == 2
    assert b"raw \xff\xfe --fix;$(x)\n" in (folder / "é run" / "rank1.log").read_bytes()
    again = ranktrace(folder, "diagnose", "é run", "--json")
    assert again.returncode == 1
    assert json.loads(again.stdout) == json.loads((folder / "é run" / "verdict.json").read_text())
    assert json.loads(again.stdout)["outcome"] == "deadlock"


def test_a_script_that_never_became_distributed_is_not_called_healthy(tmp_path):
    (tmp_path / "alone.py").write_text("print('hello')")

    done = ranktrace(tmp_path, "run", "--", sys.executable, "alone.py")

    assert done.returncode == 1
    assert done.stdout.startswith("hello\n")
    assert "never became distributed" in done.stdout


def test_an_error_before_any_rank_exists_is_named(tmp_path):
    (tmp_path / "broken.py").write_text("import os\nimport no_such_package\n")

    run = jobs.run(tmp_path, "broken.py")

    assert run.outcome == "crashed"
    assert "ModuleNotFoundError" in run.findings[0].headline
    assert run.findings[0].places[0].line == 2


def test_a_rank_that_fails_before_it_joins_is_named_and_not_the_peer_that_torchrun_then_kills(tmp_path):
    (tmp_path / "train.py").write_text(
        "import glob, os, time\n"
        "if os.environ['RANK'] == '1':\n"
        "    while not glob.glob('run/trace/*.table'):\n"
        "        time.sleep(0.05)\n"
        "    open('no-such-shard')\n"
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
    )

    run = jobs.run(tmp_path, "train.py", ranks=2, forked=False)

    assert run.outcome == "crashed"
    assert run.findings[0].headline.startswith("crash: rank 1 raised FileNotFoundError")


def test_runs_side_by_side_get_a_folder_each(tmp_path):
    (tmp_path / "say.py").write_text("import sys; print(sys.argv[1])")

    def say(word):
        return kit.run("say.py", [word], out=tmp_path / "run", cwd=tmp_path, quiet=True, timeout=60)

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(say, "abc"))

    assert [run.output(0) for run in runs] == ["a\n", "b\n", "c\n"]
    with pytest.raises(kit.RanktraceError, match="3 separate runs"):
        kit.load(tmp_path)


def test_the_notebook_side_never_imports_torch():
    code = (
        "import sys, kit, kit.cli, kit.launch.job, kit.view.report.report; kit.run, kit.Verdict, kit.SafeLoggingError"
    )
    code += "; assert not {'torch', 'kit.probe'} & sys.modules.keys()"

    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
