import json
from types import SimpleNamespace

import pytest

from tests.jobs import RANKTRACE
from tests.notebooks.support import family_in


@pytest.fixture
def family(tmp_path):
    with family_in(tmp_path) as family:
        yield family


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """One real `ranktrace demo`, on a machine where another environment has taken the kernel name python3."""
    with family_in(tmp_path_factory.mktemp("demo")) as family:
        foreign = family.folder / ".state" / "foreign"
        (foreign / "kernels" / "python3").mkdir(parents=True)
        spec = {"argv": ["false", "{connection_file}"], "display_name": "Foreign", "language": "python"}
        (foreign / "kernels" / "python3" / "kernel.json").write_text(json.dumps(spec))
        family.env["JUPYTER_PATH"] = str(foreign)
        out = family.folder / "my {reports} é"
        result = family.run(*RANKTRACE, "demo", "--out", out, timeout=1200)
        return SimpleNamespace(out=out, result=result, left=family.alive(), folder=family.folder)
