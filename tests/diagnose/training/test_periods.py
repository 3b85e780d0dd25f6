"""Which patterns of logging count as having a fixed period."""

import random

import pytest

from kit.diagnose.rules.latent_hang import has_fixed_period


def epochs(logs_if, count=3, length=22):
    steps = [[step for step in range(length) if logs_if(epoch * length + step, step)] for epoch in range(count)]
    return [([step + 1 for step in logged], length) for logged in steps]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "logs_if",
    [
        lambda overall, step: True,
        lambda overall, step: overall % 4 == 0,
        lambda overall, step: step % 5 == 0,
        lambda overall, step: step == 0,
        lambda overall, step: step < 3,
        lambda overall, step: overall > 10,
        lambda overall, step: overall % 5 == 0 or step == 21,
        lambda overall, step: (overall + 1) % 5 == 0 or step == 0,
        lambda overall, step: overall // 2 % 3 == 0,
        lambda overall, step: overall % 2 == 0 or overall % 3 == 0,
        lambda overall, step: overall in (1, 2, 4, 8, 16, 32, 64),
    ],
)
def test_a_condition_on_the_step_has_one(logs_if, count):
    assert has_fixed_period(epochs(logs_if, count))


@pytest.mark.parametrize("seed", range(20))
def test_a_condition_on_shuffled_data_has_none(seed):
    chosen = random.Random(seed).sample(range(66), 12)

    assert not has_fixed_period(epochs(lambda overall, step: overall in chosen))


def test_a_condition_on_data_in_a_fixed_order_has_none():
    assert not has_fixed_period(epochs(lambda overall, step: step in (2, 3, 9, 14, 16)))
