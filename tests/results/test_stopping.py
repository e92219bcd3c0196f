import json
from itertools import zip_longest
from math import inf, nan

import pytest

from gflow.model.job import Task
from gflow.results.curves import Progress
from gflow.results.files import read_reported
from gflow.results.stopping import Sibling, reason_to_stop
from tests.support.core import Core


def progress_of(values, norms=()):
    progress = Progress(1, [0, 0, 0])
    lines = (json.dumps({"loss": value, "grad_norm": norm}) for value, norm in zip_longest(values, norms, fillvalue=1))
    read_reported(progress, "\n".join(lines).encode(), ["loss"])
    return progress


def stops(values, siblings=(), finished=True, norms=(), repeats=None, **spec):
    """`repeats` are the curves so far of the two other tasks of its setting."""
    core = Core()
    job = core.job(core.submit(**{"metrics": ("loss",), "early_stop": "median"} | spec))
    job.task = Task(parameters={"seed": b"1"})
    others = [Sibling(progress_of(each).curves["loss"], finished, False, at) for at, each in enumerate(siblings)]
    others += [Sibling.of(job, progress_of(each).curves["loss"], finished, False) for each in repeats or ()]
    return reason_to_stop(job, progress_of(values, norms), others, 1 if repeats is None else 3) is not None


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
        ("loss=nan", [1, nan], True),
        ("loss=nan", [1, nan, 1], False),
        ("loss=nan", [1, inf], False),
        ("loss=nan", [1, inf, inf, inf], True),
        ("loss=nan", [1], False),
        ("loss>10", [1, 11, 1], True),
        ("loss>10", [10], False),
    ],
)
def test_conditions(condition, values, is_stopped):
    assert stops(values, stop_if=(condition,), early_stop=None) == is_stopped


@pytest.mark.parametrize(
    ("values", "norms", "is_stopped"),
    [([2, 0], [1, nan], True), ([2] * 16, [inf] * 16, False), ([2] * 20, [nan] * 20, True), ([2, 0], [inf, 1], False)],
)
def test_gradients_show_a_divergence_unless_their_overflow_may_pass(values, norms, is_stopped):
    assert stops(values, norms=norms, stop_if=("loss=nan",), early_stop=None) == is_stopped


def test_repeats_are_stopped_by_their_mean_and_never_alone():
    assert not stops([9] * 50, LEVEL, repeats=[])
    assert not stops([2.5] * 50, LEVEL, repeats=[[1] * 100])
    assert stops([1.5] * 50, LEVEL, repeats=[[9] * 100])
