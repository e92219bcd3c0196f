"""What a job's runs came to: its metrics, the code that ran, and the cause of a failure."""

from bisect import bisect_right
from math import isnan

from msgspec import Struct

MAX_POINTS = 400

Point = tuple[float, float]
"""A step and a value."""


class Figure(Struct, frozen=True, array_like=True):
    """One metric without its curve."""

    name: str
    step: float
    last: float
    lowest: float | None
    highest: float | None


class Cause(Struct, frozen=True, omit_defaults=True):
    kind: str
    summary: str
    """The same for jobs that failed alike."""
    evidence: str | None = None
    """The line of the log that shows it."""
    subject: str | None = None
    """What is missing, such as a module's name."""


class Code(Struct, frozen=True, omit_defaults=True):
    commit: str
    changes: str | None = None
    """A digest of what the tracked files had beyond the commit."""


class Results(Struct, frozen=True, omit_defaults=True):
    """Its figures, other names and cause come from the log, and have the log's rights."""

    figures: tuple[Figure, ...] = ()
    other_names: tuple[str, ...] = ()
    """If a metric never appeared: the names that did."""
    bad_lines: int = 0
    """In $GFLOW_METRICS."""
    cause: Cause | None = None
    program: str | None = None
    code: Code | None = None

    def figure(self, name: str) -> Figure | None:
        return next((figure for figure in self.figures if figure.name == name), None)


class Curve(Struct, omit_defaults=True):
    """A metric's values by step. It keeps every `stride`th, and besides those the last, the lowest and the highest."""

    last: Point
    kept: list[Point] = []
    stride: int = 1
    count: int = 0
    lowest: Point | None = None
    highest: Point | None = None
    had_nan: bool = False

    def add(self, step: float, value: float) -> None:
        self.last = point = (step, value)
        if self.count % self.stride == 0:
            self.kept.append(point)
            if len(self.kept) > MAX_POINTS:
                del self.kept[1::2]
                self.stride *= 2
        self.count += 1
        if isnan(value):
            self.had_nan = True
            return
        if self.lowest is None or value < self.lowest[1]:
            self.lowest = point
        if self.highest is None or value > self.highest[1]:
            self.highest = point

    def rewind(self, step: float) -> None:
        """For a run that goes on from a checkpoint, and so does these steps again."""
        self.kept = [point for point in self.kept if point[0] < step]

    def value_at(self, step: float) -> float | None:
        """The latest by then. None if it has none by then, or has not come so far."""
        if step >= self.last[0]:
            return self.last[1] if step == self.last[0] else None
        at = bisect_right(self.kept, step, key=lambda point: point[0])
        return self.kept[at - 1][1] if at else None

    def points(self) -> list[Point]:
        kept = self.kept[:-1] if (self.count - 1) % self.stride == 0 else self.kept  # less the last
        extremes = {p for p in (self.lowest, self.highest) if p and p[0] <= self.last[0]}.difference(kept, [self.last])
        return [*sorted([*kept, *extremes], key=lambda point: point[0]), self.last]

    def figure(self, name: str) -> Figure:
        lowest, highest = (point[1] if point else None for point in (self.lowest, self.highest))
        return Figure(name, *self.last, lowest, highest)
