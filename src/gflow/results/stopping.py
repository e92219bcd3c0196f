"""When a running job's metrics say that it is not worth going on with."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from math import inf, isfinite, isnan
from statistics import median
from typing import NamedTuple

from gflow.model.job import Job
from gflow.model.text.metrics import COMPARISONS, format_value, parse_early_stop, parse_stop_condition
from gflow.results.curves import Curve, Progress
from gflow.results.names import objective_of
from gflow.results.ranking import is_a_repeat, setting_of

_LEAST_SIBLINGS = 2
_WARM_UP_PART, _NEARLY_DONE_PART = 0.2, 0.9
"""Of the steps that the finished siblings took."""
_WARM_UP_VALUES, _WARM_UP_VALUES_IF_NONE_FINISHED = 3, 10
_LASTING_INFINITIES, _LASTING_OVERFLOWS = 3, 20
"""Mixed precision begins with a scale that overflows, and halves it once a step, which can take 16 steps."""


class Sibling(NamedTuple):
    objective: Curve
    has_finished: bool
    has_diverged: bool
    setting: Hashable

    @classmethod
    def of(cls, job: Job, objective: Curve, has_finished: bool, has_diverged: bool) -> "Sibling":
        return cls(objective, has_finished, has_diverged, _setting(job))


def _setting(job: Job) -> Hashable:
    is_repeated = any(is_a_repeat(name, job.spec.average_over) for name in job.task.parameters or ())
    return setting_of(job.task, job.spec.average_over) if is_repeated else job.first_job_id


def has_diverged(progress: Progress, names: Iterable[str]) -> str | None:
    """Of a job that still runs, and so may recover from an overflow: what shows that it has."""
    curves = progress.curves
    for name in filter(curves.__contains__, names):
        step, value = curves[name].last
        latest = [each for _, each in curves[name].kept[-_LASTING_INFINITIES:]]
        if isnan(value) or (not isfinite(value) and sum(not isfinite(each) for each in latest) >= _LASTING_INFINITIES):
            return f"{name} was {value} at step {step:g}"
    # The Trainer prints a loss of 0 in the place of nan.
    if progress.bad_gradients >= (1 if progress.has_zero_loss else _LASTING_OVERFLOWS):
        return "grad_norm was not finite"
    return None


def reason_to_stop(job: Job, progress: Progress, siblings: Collection[Sibling], repeats: int) -> tuple[str, str] | None:
    """The rule, and the values that meet it. `repeats` counts the tasks of its setting, with itself."""
    spec, curves = job.spec, progress.curves
    for condition in spec.stop_if:
        name, comparison, limit = parse_stop_condition(condition)
        if isnan(limit):
            met = has_diverged(progress, [name]) if name in curves else None
        else:
            met = _how_it_is_met(name, curves[name], comparison, limit) if name in curves else None
        if met:
            return f"by --stop-if {condition}", met
    name, direction = objective_of(spec) or ("", None)
    if spec.early_stop is not None and direction is not None and name in curves:
        own = Sibling.of(job, curves[name], False, bool(has_diverged(progress, [name])))
        sign, warm_up = -1 if direction == "max" else 1, parse_early_stop(spec.early_stop)
        if worse := _how_it_is_worse(own, siblings, repeats, sign, warm_up):
            what = "its best" if repeats == 1 else "its setting's mean"
            return f"as its {name} was worse than its siblings' median", f"{what} {name} was {worse}"
    return None


def _how_it_is_met(name: str, curve: Curve, comparison: str, limit: float) -> str | None:
    """By any value so far."""
    for step, value in filter(None, (curve.lowest, curve.highest)):
        if COMPARISONS[comparison](value, limit):
            return f"{name} was {format_value(value)} at step {step:g}"
    return None


def _how_it_is_worse(
    own: Sibling, siblings: Collection[Sibling], repeats: int, sign: int, warm_up: float | None
) -> str | None:
    """Its best so far against their values at its step, or at the furthest step that enough of them have reached.

    Taking its best keeps one noisy value from stopping it. Repeats are judged together, by their mean, and never one
    alone: to stop only a setting's unlucky seeds would flatter it.
    """
    curve, others = own.objective, [sibling for sibling in siblings if sibling.setting != own.setting]
    reached = sorted((sibling.objective.last[0] for sibling in others), reverse=True)
    if len(reached) < _LEAST_SIBLINGS:
        return None
    step = min(curve.last[0], reached[_LEAST_SIBLINGS - 1])
    lengths = [sibling.objective.last[0] for sibling in siblings if sibling.has_finished]
    length = median(lengths) if lengths else None
    if warm_up is None:
        least_values = _WARM_UP_VALUES if length else _WARM_UP_VALUES_IF_NONE_FINISHED
        if len(curve.kept) < least_values:
            return None
        warm_up = max(curve.kept[least_values - 1][0], _WARM_UP_PART * (length or 0))
    if step < warm_up or (length and curve.last[0] >= _NEARLY_DONE_PART * length):
        return None
    values: defaultdict[Hashable, list[float]] = defaultdict(list)
    for sibling in siblings:
        if (value := sibling.objective.value_at(step)) is not None:
            values[sibling.setting].append(inf if sibling.has_diverged or not isfinite(value) else sign * value)
    best = curve.lowest if sign > 0 else curve.highest
    ours = [*values.pop(own.setting, ()), inf if best is None or own.has_diverged else sign * best[1]]
    if len(values) < _LEAST_SIBLINGS or len(ours) < min(repeats, 2):
        return None
    mean, middle = sum(ours) / len(ours), median(sum(each) / len(each) for each in values.values())
    if not mean > middle:
        return None
    shown = format_value(sign * mean) if isfinite(mean) else "nan"
    return f"{shown}, and the median of {len(values)} siblings at step {step:g} was {format_value(sign * middle)}"
