"""The comparison of output forgives only what differs between two untraced runs."""

import pytest

from tests.ecosystem.output import differences

pytestmark = pytest.mark.short


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", ""),
        ("rank 0\nrank 1\n", "rank 1\nrank 0\n"),
        ("rank 0\nrank 1\n", "rank 1rank 0\n\n"),
        ("[2026-01-02 03:04:05,678] process 12 spawned\n", "[2026-01-02 03:04:59,001] process 345 spawned\n"),
    ],
)
def test_order_times_and_pids_may_differ(first, second):
    assert differences(first, second) == ([], [])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("done\ndone\n", "done\n", (["done\n"], [])),
        ("done\n", "done\n\n", ([], ["\n"])),
        ("loss 4.1280388\n", "loss 4.1280389\n", (["loss 4.1280388\n"], ["loss 4.1280389\n"])),
    ],
)
def test_anything_else_is_a_difference(first, second, expected):
    assert differences(first, second) == expected
