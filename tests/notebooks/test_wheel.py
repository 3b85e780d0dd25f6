"""The wheel, installed outside the checkout."""

import json
import sys
import sysconfig
import urllib.request
import venv
from pathlib import Path

import pytest

from tests.notebooks.support import LAB_OPTIONS, NOTEBOOKS, ROOT, family_in, lab_address

pytestmark = pytest.mark.wheel


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The bin folder of a new environment that has the wheel, and borrows every other package from this one."""
    with family_in(tmp_path_factory.mktemp("wheel")) as family:
        built = family.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
        assert built.returncode == 0, built.stdout
        home = family.folder / "env"
        venv.create(home, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
        installed = family.run(*pip, "install", "--no-deps", "--no-index", *family.folder.glob("dist/*.whl"))
        assert installed.returncode == 0, installed.stdout
        # The .pth files of a folder that is added this way are not read, so the editable checkout stays out.
        packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
        assert (home / "share/jupyter/labextensions/ranktrace/static/extension.js").is_file()
        for kind in ("lab", "nbconvert"):
            (home / "share/jupyter" / kind).symlink_to(Path(sys.prefix, "share/jupyter", kind))
        assert str(packages) in family.run(home / "bin/python", "-c", "import kit; print(kit.__file__)").stdout
        return home / "bin"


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
