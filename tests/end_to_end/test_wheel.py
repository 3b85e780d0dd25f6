"""The wheel, installed outside the checkout."""

import json
import os
import sys
import sysconfig
import urllib.request
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.families import LAB_OPTIONS, NOTEBOOKS, ROOT, SAVED_RUNS, family_in, lab_address

pytestmark = pytest.mark.wheel


def install(family, wheel):
    """A new environment with the wheel alone, and its folder of packages."""
    home = family.folder / "env"
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    installed = family.run(*pip, "install", "--no-deps", "--no-index", wheel)
    assert installed.returncode == 0, installed.stdout
    return home, Path(sysconfig.get_path("purelib", vars={"base": home}))


def dependencies_of(distribution):
    """All that installing it with no extra brings, as this environment has them."""
    found = {}
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            dependency = metadata.distribution(requirement.name)
            found |= {dependency.name: dependency, **dependencies_of(dependency)}
    return found


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    with family_in(tmp_path_factory.mktemp("wheel")) as family:
        built = family.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
        assert built.returncode == 0, built.stdout
        (wheel,) = family.folder.glob("dist/*.whl")
        return wheel


@pytest.fixture(scope="module")
def scripts(tmp_path_factory, wheel):
    """The bin folder of a new environment that has the wheel, and borrows every other package from this one."""
    with family_in(tmp_path_factory.mktemp("full")) as family:
        home, packages = install(family, wheel)
        # The .pth files of a folder that is added this way are not read, so the editable checkout stays out.
        (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
        assert (home / "share/jupyter/labextensions/ranktrace/static/extension.js").is_file()
        for kind in ("lab", "nbconvert"):
            (home / "share/jupyter" / kind).symlink_to(Path(sys.prefix, "share/jupyter", kind))
        assert str(packages) in family.run(home / "bin/python", "-c", "import kit; print(kit.__file__)").stdout
        return home / "bin"


@pytest.fixture(scope="module")
def light(tmp_path_factory, wheel):
    """The bin folder of one that has the wheel, and links to the files of its own dependencies only."""
    with family_in(tmp_path_factory.mktemp("light")) as family:
        home, packages = install(family, wheel)
        (ranktrace,) = metadata.distributions(name="ranktrace", path=[str(packages)])
        for dependency in dependencies_of(ranktrace).values():
            for file in dependency.files:
                link = Path(os.path.normpath(packages / file))
                if link.is_relative_to(home) and file.locate().is_file():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file.locate())
        return home / "bin"


def test_the_light_install_is_under_250_mb(light):
    assert (light / "py-spy").is_file()
    assert sum(path.stat().st_size for path in light.parent.rglob("*") if path.is_file()) < 250e6


def test_the_light_install_reads_a_run_and_a_log(light, family):
    run, log = SAVED_RUNS / "epoch-end-deadlock", ROOT / "tests/fixtures/logs/cuda_oom.out"

    assert "out of memory" in family.run(light / "ranktrace", "diagnose", log).stdout
    for command, output in (("report", "run.html"), ("export", "run.json")):
        done = family.run(light / "ranktrace", command, run, "-o", output)
        assert (done.returncode, (family.folder / output).is_file()) == (0, True), done.stdout


@pytest.mark.parametrize(("path", "options"), [("", ["--python", sys.executable]), (Path(sys.executable).parent, [])])
def test_the_light_install_runs_a_script_in_the_training_environment(light, family, path, options):
    script = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()"
    (family.folder / "train.py").write_text(script)
    family.env["PATH"] = str(path or light)

    done = family.run(light / "ranktrace", "run", "--ranks", 2, *options, "train.py")

    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("words", "remedy"),
    [("run train.py", "--python"), ("demo", "ranktrace[notebooks]"), ("lab", "ranktrace[notebooks]")],
)
def test_the_light_install_says_what_is_missing(light, family, words, remedy):
    (family.folder / "train.py").touch()
    family.env["PATH"] = str(light)

    done = family.run(light / "ranktrace", *words.split())

    assert (done.returncode, len(done.stdout.splitlines())) == (2, 1)
    assert remedy in done.stdout


def test_safe_logging_says_what_is_missing(light, family):
    assert family.run(light / "python", "-c", "import kit; kit.SafeLogging").stdout.endswith("pip install lightning\n")


def test_it_holds_every_template_script_and_stylesheet(scripts):
    (package,) = scripts.parent.glob("lib/*/site-packages/kit")
    wanted, held = ({path.relative_to(kit) for path in kit.glob("*/assets/*")} for kit in (ROOT / "kit", package))

    assert held == wanted
    assert {path.parts[0] for path in held} == {"verdict", "view"}


def test_a_demo_notebook_runs_with_other_parameters(scripts, family):
    result = family.run(scripts / "ranktrace", "demo", "01", "--out", "reports", "-p", "epochs", "1", timeout=600)

    assert result.returncode == 0, result.stdout
    index = (family.folder / "reports/index.html").read_text()
    assert "epoch_end.py:" in index
    assert "2 of 2 logged values match" in index


def test_lab_copies_the_notebooks_and_keeps_an_edited_one(scripts, family):
    edited = family.folder / "investigate.ipynb"
    edited.write_text("my edits")

    server = family.start(scripts / "ranktrace", "lab", *LAB_OPTIONS)
    address = lab_address(family)

    def get(what):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(address.replace("/lab?", f"/api/{what}?"), timeout=60) as response:
            return json.load(response)

    assert {entry["name"] for entry in get("contents")["content"]} >= {path.name for path in NOTEBOOKS.glob("*.ipynb")}
    assert get("kernelspecs")["kernelspecs"]["python3"]["spec"]["argv"][0] == str(scripts / "python")
    assert edited.read_text() == "my edits"
    server.terminate()
    assert server.wait(60) == 0
