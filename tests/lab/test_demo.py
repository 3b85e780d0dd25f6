"""The demo's handling of bad input and of failure. Its real notebooks run in tests/end_to_end."""

import importlib.util

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from kit.errors import RanktraceError
from kit.lab import demo


@pytest.mark.parametrize(
    ("names", "parameters", "message"),
    [
        (["09"], {}, "no notebook starts with '09'"),
        ([], {"rank": 3}, "did you mean ranks"),
        (["04"], {"device": "cpu"}, "no parameter device"),
        ([], {"epochs": "many"}, "parameter epochs must be"),
    ],
)
def test_a_mistake_is_reported_before_anything_runs(tmp_path, names, parameters, message):
    with pytest.raises(RanktraceError, match=message):
        demo.run_demo(tmp_path / "out", names, parameters)
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)

    with pytest.raises(RanktraceError, match=r"ranktrace\[notebooks\]"):
        demo.run_demo(tmp_path)


def test_a_users_copy_of_a_notebook_is_not_overwritten(tmp_path):
    (tmp_path / "01_epoch_end_deadlock.ipynb").write_text("my edits")

    with pytest.raises(RanktraceError, match="would be overwritten"):
        demo.run_demo(tmp_path)
    assert (tmp_path / "01_epoch_end_deadlock.ipynb").read_text() == "my edits"


def test_a_failed_notebook_shows_in_the_index_and_the_rest_still_run(tmp_path, monkeypatch):
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    for name, source in {"01_fails": "assert False, 'no hang'", "02_passes": "6 * 7"}.items():
        cells = [new_code_cell(source, metadata={"tags": ["summary"]})]
        nbformat.write(new_notebook(cells=cells, metadata=metadata), tmp_path / f"{name}.ipynb")
    monkeypatch.setattr(demo, "notebooks_folder", lambda: tmp_path)

    with pytest.raises(RanktraceError, match=r"01_fails\.ipynb failed with AssertionError: no hang"):
        demo.run_demo(tmp_path / "out")

    index = (tmp_path / "out/index.html").read_text()
    assert "AssertionError: no hang" in index
    assert ">42</pre>" in index
    for name in ("index", "01_fails", "02_passes"):
        page = (tmp_path / f"out/{name}.html").read_text()
        assert all(f'href="{other}.html"' in page for other in ("index", "01_fails", "02_passes"))
        assert f'href="{name}.html" aria-current' in page
