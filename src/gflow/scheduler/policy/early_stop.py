"""When a running job's metrics say that it is not worth going on with."""

from collections.abc import Collection, Mapping
from math import inf, isnan
from statistics import median
from typing import NamedTuple

from gflow.model.job import Spec
from gflow.model.results import Curve
from gflow.model.text.metrics import COMPARISONS, format_value, parse_early_stop, parse_stop_condition

_LEAST_SIBLINGS = 2
_WARM_UP_PART, _NEARLY_DONE_PART = 0.2, 0.9
"""Of the steps that the finished siblings took."""
_WARM_UP_VALUES, _WARM_UP_VALUES_IF_NONE_FINISHED = 3, 10


class Sibling(NamedTuple):
    objective: Curve
    has_finished: bool


def reason_to_stop(spec: Spec, curves: Mapping[str, Curve], siblings: Collection[Sibling]) -> tuple[str, str] | None:
    """The rule, and the values that meet it."""
    for condition in spec.stop_if:
        name, comparison, limit = parse_stop_condition(condition)
        if name in curves and (met := _how_it_is_met(curves[name], comparison, limit)):
            return f"by --stop-if {condition}", f"{name} {met}"
    name, is_higher_better = spec.objective or ("", False)
    if spec.early_stop is not None and name in curves:
        sign, warm_up = -1 if is_higher_better else 1, parse_early_stop(spec.early_stop)
        if worse := _how_it_is_worse(curves[name], siblings, sign, warm_up):
            return f"as its {name} was worse than its siblings' median", f"its best {name} was {worse}"
    return None


def _how_it_is_met(curve: Curve, comparison: str, limit: float) -> str | None:
    """By any value so far."""
    if isnan(limit):
        return "was nan" if curve.had_nan else None
    for step, value in filter(None, (curve.lowest, curve.highest)):
        if COMPARISONS[comparison](value, limit):
            return f"was {format_value(value)} at step {step:g}"
    return None


def _how_it_is_worse(own: Curve, siblings: Collection[Sibling], sign: int, warm_up: float | None) -> str | None:
    """Its best so far against their values at its step, or at the furthest step that enough of them have reached.

    Taking its best keeps one noisy value from stopping it.
    """
    reached = sorted((sibling.objective.last[0] for sibling in siblings), reverse=True)
    if len(reached) < _LEAST_SIBLINGS:
        return None
    step = min(own.last[0], reached[_LEAST_SIBLINGS - 1])
    lengths = [sibling.objective.last[0] for sibling in siblings if sibling.has_finished]
    length = median(lengths) if lengths else None
    if warm_up is None:
        least_values = _WARM_UP_VALUES if length else _WARM_UP_VALUES_IF_NONE_FINISHED
        if len(own.kept) < least_values:
            return None
        warm_up = max(own.kept[least_values - 1][0], _WARM_UP_PART * (length or 0))
    if step < warm_up or (length and own.last[0] >= _NEARLY_DONE_PART * length):
        return None
    theirs = [value for sibling in siblings if (value := sibling.objective.value_at(step)) is not None]
    if len(theirs) < _LEAST_SIBLINGS:
        return None
    middle = median(inf if isnan(value) else sign * value for value in theirs)
    best = own.lowest if sign > 0 else own.highest
    if (inf if best is None else sign * best[1]) <= middle or isnan(middle):
        return None
    shown = "nan" if best is None else format_value(best[1])
    return f"{shown}, and the median of {len(theirs)} siblings at step {step:g} was {format_value(sign * middle)}"
