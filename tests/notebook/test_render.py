import copy
import gzip
import json
import os
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from kit.errors import RanktraceError
from kit.notebook.render import render_notebook

WIDGET = {"application/vnd.jupyter.widget-view+json": {"model_id": "1"}, "text/plain": "Button()"}


def cell(*outputs, source="pass", tags=()):
    return new_code_cell(source, execution_count=1, outputs=list(outputs), metadata={"tags": list(tags)})


def shown(data):
    return new_output("display_data", data)


@pytest.fixture
def render(tmp_path):
    def render(*cells, **metadata):
        nbformat.write(new_notebook(cells=list(cells), metadata=metadata), tmp_path / "in.ipynb")
        return render_notebook(tmp_path / "in.ipynb", tmp_path / "new/out.html").read_text()

    return render


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b'{"nbformat": 4}', b'{"cells": [', b"\xff\xfe"])
def test_a_file_that_is_no_notebook_is_refused(tmp_path, content):
    (tmp_path / "in.ipynb").write_bytes(content)

    with pytest.raises(RanktraceError, match="is not a notebook"):
        render_notebook(tmp_path / "in.ipynb", tmp_path / "out.html")


def full_notebook():
    picture = {"image/png": "AAAA"}
    outputs = [
        new_output("stream", text="printed"),
        shown({"text/html": "<p>x</p>"}),
        shown(picture),
        new_output("execute_result", {"text/markdown": "*x*"}, execution_count=1),
        new_output("error", ename="Error", evalue="x", traceback=[]),
    ]
    prose = new_markdown_cell("# Title\n![x](attachment:a.png)", attachments={"a.png": picture})
    cells = [prose, cell(tags=["injected-parameters"]), cell(*outputs, tags=["summary"])]
    return json.loads(nbformat.writes(new_notebook(cells=cells, metadata={"papermill": {"parameters": {"args": 1}}})))


def paths_in(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield [key]
        yield from ([key, *path] for path in paths_in(child))


@pytest.mark.parametrize("damage", ["missing", None, 99, "\udc80\x1b[2J", [3], {"x": {}}], ids=ascii)
def test_a_notebook_damaged_anywhere_is_rendered_or_refused_in_one_line(tmp_path, damage):
    whole, rendered, refused = full_notebook(), 0, 0
    for *path, key in paths_in(whole):
        node = notebook = copy.deepcopy(whole)
        for step in path:
            node = node[step]
        if damage == "missing":
            del node[key]
        else:
            node[key] = damage
        (tmp_path / "in.ipynb").write_text(json.dumps(notebook))
        try:
            render_notebook(tmp_path / "in.ipynb", tmp_path / "out.html")
            rendered += 1
        except RanktraceError as error:
            assert str(error).isprintable()
            refused += 1

    assert rendered and refused


def test_a_refusal_says_where_the_damage_is(tmp_path):
    notebook = full_notebook()
    notebook["cells"][1]["source"] = 3
    (tmp_path / "in.ipynb").write_text(json.dumps(notebook))

    with pytest.raises(RanktraceError, match="is not a notebook: at cells/1/source, 3 is not"):
        render_notebook(tmp_path / "in.ipynb", tmp_path / "out.html")


def test_a_bom_crlf_and_unknown_fields_change_nothing_and_gzip_is_named(tmp_path):
    def page(content):
        (tmp_path / "in.ipynb").write_bytes(content)
        return render_notebook(tmp_path / "in.ipynb", tmp_path / "out.html").read_text()

    notebook = full_notebook()
    clean = json.dumps(notebook, indent=1).encode()
    notebook["cells"][0]["outputs"] = 3
    notebook["cells"][2]["outputs"][0]["data"] = 3

    assert page(clean) == page(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")) == page(json.dumps(notebook).encode())
    with pytest.raises(RanktraceError, match="compressed"):
        page(gzip.compress(clean))


def test_a_huge_file_is_refused(tmp_path):
    (tmp_path / "in.ipynb").touch()
    os.truncate(tmp_path / "in.ipynb", 3 << 30)

    with pytest.raises(RanktraceError, match="up to 128 MiB"):
        render_notebook(tmp_path / "in.ipynb", tmp_path / "out.html")


def test_a_missing_or_unexecuted_notebook_is_refused(tmp_path, render):
    with pytest.raises(RanktraceError, match="cannot read"):
        render_notebook(tmp_path / "none.ipynb", tmp_path / "out.html")
    with pytest.raises(RanktraceError, match="has not been executed"):
        render(new_code_cell("1"))


def test_the_notebook_is_not_overwritten_by_its_page(tmp_path, render):
    render(cell())

    with pytest.raises(RanktraceError, match="is an input"):
        render_notebook(tmp_path / "in.ipynb", tmp_path / "in.ipynb")


def test_an_error_and_then_the_verdict_come_first(render):
    page = render(
        new_markdown_cell("# Title\n\nThe prose."),
        cell(shown({"text/html": '<div class="rt-verdict">The verdict.</div>'})),
        cell(new_output("error", ename="AssertionError", evalue="no hang", traceback=[])),
    )

    assert page.index("<h1>Title") < page.index("no hang") < page.index("The verdict.") < page.index("The prose.")


def test_a_widget_shows_its_fallback_or_nothing(render):
    page = render(cell(shown(WIDGET), shown({**WIDGET, "text/html": "<p>The fallback.</p>"})))

    assert "The fallback." in page
    assert "Button()" not in page


def test_source_and_output_stay_text(render):
    markup = "<script>alert(1)</script>"

    page = render(cell(new_output("stream", text=markup), shown({"text/plain": markup}), source=f"x = '{markup}'"))

    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 3


def test_home_directories_and_secrets_are_left_out(render):
    path = f"{Path.home()}/job/train.py"
    outputs = new_output("stream", text=f"{path}\nMY_PASSWORD=hush"), shown({"text/html": f"<p>{path}</p>"})
    given = {"script": path, "args": "--token hush"}

    page = render(
        new_markdown_cell(path),
        cell(source=repr(given), tags=["injected-parameters"]),
        cell(*outputs, source=repr(path)),
        papermill={"parameters": given},
    )

    assert page.count("~/job/train.py") == 5
    assert path not in page
    assert "hush" not in page
