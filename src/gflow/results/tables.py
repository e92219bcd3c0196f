"""Tables on the console: those with a header above rows of numbers, and boxes with a name and a value on each row."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gflow.model.text.metrics import number_in
from gflow.results.curves import Places, Progress
from gflow.results.names import counter_in, likeness

_BOXED = re.compile(r"\| {1,9}(\S[^|]{0,100})\| {1,9}(\S{0,30}) {0,99}\|\s{0,9}")
_BAR_AT_THE_END = re.compile(r": {1,3}\d{1,3}%")
_COUNT = re.compile(r"(\d{1,15})(?:/\d{1,15})?")
_HAS_A_NUMBER = re.compile(r"[:=]|(?<![\w@(.-])[-.]?\d|\b(?:nan|inf)\b")
_ROWS_OF_TOTALS = ("all", "total", "overall", "mean", "average", "avg")
_MOST_CELLS, _LINE_CHARS = 200, 2000


class Row(NamedTuple):
    values: list[tuple[str, float]]
    places: Places


_NOTHING_YET = Row([], {})


def read_line(progress: Progress, line: str, names: Sequence[str]) -> Row | None:
    """None if the line is no part of a table."""
    state = progress.console
    if len(line) > _LINE_CHARS:
        return None
    if line[0] == "|" and (boxed := _BOXED.fullmatch(line)):
        name, value = boxed[1].strip(), number_in(boxed[2])
        if not boxed[2]:
            state.section = name
        elif value is not None and not (state.header and number_in(name) is not None):
            state.boxed = [*state.boxed[-_MOST_CELLS:], (state.section + name, value)]
        if not boxed[2] or (value is not None and number_in(name) is None):
            return _NOTHING_YET
    if state.boxed:  # only now is its step known, which may stand below the values
        values, state.boxed, state.section = state.boxed, [], ""
        counters = sorted((found, value) for name, value in values if (found := counter_in(name)))
        if line[0] in "-+=":
            return Row(values, {unit: value for (_, unit), value in counters[:1]})
    text = _BAR_AT_THE_END.split(line, 1)[0] if "%" in line else line
    if not _HAS_A_NUMBER.search(text):
        cells = _cells(text)
        is_header = len(cells) > 1 and any(likeness(name, cell) for name in names for cell in cells)
        if is_header or (len(cells) > 2 and cells[0].lower() == "epoch"):
            state.header = cells
            return _NOTHING_YET
    return _row(progress, _cells(text)) if state.header and "=" not in text else None


def _cells(line: str) -> list[str]:
    has_bars = re.search("[|│┃]", line)
    return [cell.strip() for cell in re.split("[|│┃]", line) if cell.strip()] if has_bars else line.split()


def _row(progress: Progress, cells: list[str]) -> Row | None:
    """It must have a step, or be the total of the rows, since those of a table by class are no curve."""
    header = progress.console.header
    if len(cells) != len(header):
        return None
    values = [(name, value) for name, cell in zip(header, cells, strict=True) if (value := number_in(cell)) is not None]
    counts = ((counter_in(name), _COUNT.fullmatch(cell)) for name, cell in zip(header, cells, strict=True))
    counters = sorted((counter, float(count[1])) for counter, count in counts if counter and count)
    places: Places = {unit: value for (_, unit), value in reversed(counters)}
    if 2 * len(values) < len(cells) or not (places or cells[0].lower() in _ROWS_OF_TOTALS):
        return None
    if "epoch" in places:
        progress.epoch = places["epoch"]
    known: Places = {} if progress.epoch is None else {"epoch": progress.epoch}
    return Row(values, dict(reversed(places.items())) or known)
