import math

import pytest

from kit.lab.arithmetic import Label, absolute_errors, check_records, loss_and_accuracy, mean_gradients


def errors_on_two_ranks(*logged):
    rows = [[{"key": "error", "forecast": 0, "measured": value} for value in rank] for rank in ([1, 2, -3], [10])]
    return check_records([{"inputs": inputs, "logged": logged} for inputs in rows], absolute_errors)


def test_no_values_prove_nothing():
    assert not check_records([{"inputs": [], "logged": []}], absolute_errors).all_right


@pytest.mark.parametrize(("logged", "right"), [(4.0, True), (2.0, False), (6.0, False), (math.nan, False)])
def test_only_the_mean_over_all_rows_is_right(logged, right):
    assert errors_on_two_ranks({"error": logged, "epoch": 0, "step": 0}).all_right == right


@pytest.mark.parametrize(("logged", "right"), [(math.nan, True), (1.0, False)])
def test_the_mean_of_a_nan_is_nan(logged, right):
    inputs = [{"key": "error", "forecast": math.nan, "measured": 1}]
    record = {"inputs": inputs, "logged": [{"error": logged, "epoch": 0, "step": 0}]}

    assert check_records([record], absolute_errors).all_right == right


def test_a_dropped_value_and_an_invented_one_are_both_wrong():
    check = errors_on_two_ranks({"other": 4.0, "epoch": 0, "step": 0})

    assert [value.label.key for value in check.wrong] == ["error", "other"]
    assert "0 of 2 logged values match" in check._repr_html_()


def test_loss_and_accuracy_come_from_logits_and_labels():
    terms = loss_and_accuracy([{"epoch": 1, "logits": [math.log(3), math.log(3)], "labels": [1, 0]}])

    assert terms[Label(1, 0, "train_loss")] == pytest.approx([-math.log(3 / 4), -math.log(1 / 4)])
    assert terms[Label(1, 0, "accuracy")] == [1, 0]


def test_steps_count_from_one_in_each_epoch():
    inputs = [{"key": "g", "epoch": 1, "batch": batch, "gradient": [value]} for batch, value in enumerate([1, 3])]
    logged = [
        {"epoch": 1, **row} for row in ({"g_step": 1, "step": 2}, {"g_step": 3, "step": 3}, {"g_epoch": 2, "step": 3})
    ]

    check = check_records([{"inputs": inputs, "logged": logged}], mean_gradients)

    assert check.all_right
    assert [value.logged for value in check.at(step=2, epoch=1).values] == [3]
