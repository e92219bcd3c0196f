"""The lists and ranges of `--param` and `--array`."""

import re

from gflow.model.errors import Invalid, TooLarge
from gflow.model.limits import MAX_ID, MAX_JOBS_PER_SUBMISSION
from gflow.model.text import printable

MAX_RANGE_VALUES = 10_000
NAME_RULE = "use ASCII letters, digits and _, with no digit first"

_MAX_DIGITS = 400  # past what any float holds, and cheap to compute with
_NUMBER = r"([-+]?)(?=\.?[0-9])([0-9]*)(?:\.([0-9]*))?(?:[eE]([-+]?[0-9]+))?"
_ARRAY_ITEM = r"([0-9]+)(?:\s*-\s*([0-9]+)(?:\s*:\s*([0-9]+))?)?"


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier()


def excerpt(text: str) -> str:
    """The user's text, quoted and cut to fit in a one-line message."""
    return f"'{printable(text if len(text) <= 60 else text[:57] + '...')}'"


def parse_param(spec: str) -> tuple[str, list[str]]:
    """The name and the values of `name=a,b,c` or `name=start:stop[:step]`."""
    where = f"--param {excerpt(spec)}"
    name, equals, text = spec.partition("=")
    name = name.strip()
    if not equals:
        raise Invalid(f"{where} has no '='; write name=a,b,c or name=start:stop[:step]")
    if not is_name(name):
        raise Invalid(f"{where}: {excerpt(name)} is not a valid name; {NAME_RULE}")
    if "," not in text and text.count(":") in (1, 2):
        numbers = [re.fullmatch(_NUMBER, part.strip()) for part in text.split(":")]
        if all(numbers):
            return name, _expand_range([_exact(number, where) for number in numbers if number], where)
    values = [value for item in text.split(",") if (value := item.strip())]
    if not values:
        raise Invalid(f"{where} has no values; write {name}=a,b,c or {name}=start:stop[:step]")
    return name, values


def _exact(number: "re.Match[str]", where: str) -> tuple[int, int]:
    """A decimal as (units, places), worth units / 10**places, with as few places as it needs."""
    sign, whole, fraction, exponent = number.groups("")
    if len(number[0]) > _MAX_DIGITS or abs(int(exponent or 0)) > _MAX_DIGITS:
        raise TooLarge(
            f"{where} has a number of more than {_MAX_DIGITS} digits; "
            "use a smaller range, or end with a comma if this is one value"
        )
    units, places = int(sign + whole + fraction), len(fraction) - int(exponent or 0)
    if places < 0:
        return units * 10**-places, 0
    while places and units % 10 == 0:
        units, places = units // 10, places - 1
    return units, places


def _expand_range(numbers: list[tuple[int, int]], where: str) -> list[str]:
    scale = max(places for _, places in numbers)
    start, stop, *given = (units * 10 ** (scale - places) for units, places in numbers)
    step = given[0] if given else 10**scale * (1 if start <= stop else -1)
    if step == 0 or (stop - start) * step < 0:
        cause = "a step of 0" if step == 0 else "a step that leads away from its stop"
        raise Invalid(f"{where} has {cause}; write start:stop:step, or end with a comma if this is one value")
    count = (stop - start) // step + 1
    if count > MAX_RANGE_VALUES:
        raise TooLarge(f"{where} has more than {MAX_RANGE_VALUES:,} values; use a larger step or a shorter range")
    step_places = numbers[2][1] if given else 0
    return [_decimal(start + index * step, scale, step_places) for index in range(count)]


def _decimal(units: int, scale: int, least_places: int) -> str:
    whole, fraction = divmod(abs(units), 10**scale)
    sign = "-" if units < 0 else ""
    if not fraction:
        return f"{sign}{whole}"
    return f"{sign}{whole}." + str(fraction).zfill(scale).rstrip("0").ljust(least_places, "0")


def parse_array(spec: str) -> tuple[list[int], int | None]:
    """The sorted, distinct indices of `1,5,10-20:2%4`, and how many of them may run at once."""
    where = f"--array {excerpt(spec)}"
    items, percent, limit_text = spec.partition("%")
    limit = None
    if percent:
        if not re.fullmatch(r"0*[1-9][0-9]*", limit_text.strip()):
            raise Invalid(f"{where}: after % comes how many jobs may run at once, 1 or more, as in 1-20%4")
        limit = _u32(limit_text.strip(), where)
    indices: set[int] = set()
    for span in {_array_span(item.strip(), where) for item in items.split(",")}:
        # One past the limit is enough to refuse, however long the span.
        indices.update(span[: MAX_JOBS_PER_SUBMISSION + 1])
        if len(indices) > MAX_JOBS_PER_SUBMISSION:
            raise TooLarge(
                f"{where} has more than {MAX_JOBS_PER_SUBMISSION:,} indices; split it over several submissions"
            )
    return sorted(indices), limit


def _array_span(item: str, where: str) -> range:
    match = re.fullmatch(_ARRAY_ITEM, item)
    if not match:
        raise Invalid(f"{where}: {excerpt(item)} is not an index or a range; write it like 1,5,10-20:2%4")
    first, last, step = (_u32(text, where) for text in (match[1], match[2] or match[1], match[3] or "1"))
    if first > last:
        raise Invalid(f"{where}: the range {first}-{last} runs backwards; write {last}-{first}")
    if step == 0:
        raise Invalid(f"{where} has a step of 0; use 1 or more")
    return range(first, last + 1, step)


def _u32(digits: str, where: str) -> int:
    digits = digits.lstrip("0") or "0"
    if len(digits) > len(str(MAX_ID)) or int(digits) > MAX_ID:
        raise Invalid(f"{where}: {excerpt(digits)} is too large; use numbers up to {MAX_ID}")
    return int(digits)
