from math import nan

import pytest

from gflow.model.results import Curve
from gflow.scheduler.policy.early_stop import Sibling, reason_to_stop
from tests.support.core import Core


def curve(values):
    made = Curve((0, 0))
    for step, value in enumerate(values, 1):
        made.add(step, value)
    return made


def stops(values, siblings=(), finished=True, **spec):
    core = Core()
    job = core.job(core.submit(**{"metrics": ("loss",), "early_stop": "median"} | spec))
    others = [Sibling(curve(each), finished) for each in siblings]
    return reason_to_stop(job.spec, {"loss": curve(values)}, others) is not None


LEVEL = [[1] * 100, [2] * 100, [3] * 100]


@pytest.mark.parametrize(
    ("values", "is_stopped"),
    [
        ([2.5] * 20, True),
        ([2.5] * 19, False),  # still warming up
        ([2.5] * 90, False),  # nearly done
        ([2] * 50, False),
        ([1.5] * 49 + [9], False),  # one noisy value
        ([nan] * 20, True),
    ],
)
def test_the_median_rule(values, is_stopped):
    assert stops(values, LEVEL) == is_stopped


def test_the_median_rule_needs_two_siblings_and_follows_the_direction_and_the_warm_up():
    assert not stops([9] * 50, LEVEL[:1])
    assert [stops([value] * 50, LEVEL, metrics=("loss:max",)) for value in (1.5, 2.5)] == [True, False]
    assert [stops([9] * steps, LEVEL, early_stop="median:5") for steps in (4, 5)] == [False, True]
    assert [stops([9] * steps, LEVEL, finished=False) for steps in (9, 10)] == [False, True]


@pytest.mark.parametrize(
    ("condition", "values", "is_stopped"),
    [
        ("loss=nan", [1, nan, 1], True),
        ("loss=nan", [1], False),
        ("loss>10", [1, 11, 1], True),
        ("loss>10", [10], False),
    ],
)
def test_a_condition_is_met_by_any_value(condition, values, is_stopped):
    assert stops(values, stop_if=(condition,), early_stop=None) == is_stopped
