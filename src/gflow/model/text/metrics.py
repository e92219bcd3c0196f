"""Metrics, conditions and rules for stopping, as people type them."""

import operator
import re
from collections.abc import Callable

from gflow.model.errors import Invalid

MAX_METRICS, MAX_METRIC_CHARS = 50, 100

COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_NAME = r"[^\W\d][\w./@ -]*"


def parse_metric(text: str) -> tuple[str, bool]:
    """The name, and whether higher is better, from `loss`, `loss:min` or `acc:max`."""
    name, _, goal = (part.strip() for part in text.partition(":"))
    if goal.lower() not in ("", "min", "max"):
        raise Invalid(f"Invalid metric {text!r}; after the colon comes min or max, as in acc:max")
    if not re.fullmatch(_NAME, name) or len(name) > MAX_METRIC_CHARS:
        raise Invalid(
            f"Invalid metric {text[:MAX_METRIC_CHARS]!r}; give its name as the job prints it, such as val_loss"
        )
    return name, goal.lower() == "max"


def parse_condition(text: str, example: str) -> tuple[str, str, str]:
    """The name, the comparison and the value, from `lr=5` or `loss>10`."""
    match = re.fullmatch(rf"\s*({_NAME})(==?|!=|[<>]=?)(.*)", text, re.DOTALL)
    if not match:
        raise Invalid(f"Invalid condition {text!r}; write it like {example}, in quotes if it has < or >")
    return match[1].strip(), match[2].replace("==", "="), match[3].strip()


def parse_stop_condition(text: str) -> tuple[str, str, float]:
    example = "loss=nan or 'loss>10'"
    name, comparison, value = parse_condition(text, example)
    number = number_in(value)
    is_special = value.lower() in ("nan", "inf", "-inf")
    if number is None or comparison == "!=" or (comparison == "=") != is_special:
        raise Invalid(
            f"Invalid --stop-if {text!r}; compare with a number by < or >, or with nan or inf by =: {example}"
        )
    return parse_metric(name)[0], comparison, number


def parse_early_stop(text: str) -> float | None:
    """The step at which the warm-up ends, if `median:STEP` gives it."""
    rule, colon, step = text.strip().lower().partition(":")
    warm_up = number_in(step)
    if rule != "median" or (colon and not (warm_up is not None and 0 <= warm_up < 1e18)):
        raise Invalid(f"Invalid --early-stop {text!r}; use median, or median:STEP to judge no task before that step")
    return warm_up


def number_in(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def format_value(value: float | str) -> str:
    """Briefly, for people. On the wire, a value that JSON has no number for is text."""
    number = float(value)
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e12 else f"{number:.4g}"
