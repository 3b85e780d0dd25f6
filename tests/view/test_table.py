import numpy as np

from kit.view.table import Table


def test_an_empty_table_displays():
    assert repr(Table([], [])) == ""
    assert "<table" in Table([], [])._repr_html_()


def test_a_table_aligns_numbers_and_escapes_text():
    table = Table(["key", "value"], [["<b>", 1 / 3], ["rows", np.int64(12345)], ["short"]], caption="/home/ada/x")

    assert repr(table).splitlines() == ["~/x", "key       value", "<b>    0.333333", "rows     12,345", "short"]
    assert "<td>&lt;b&gt;</td>" in table._repr_html_()
