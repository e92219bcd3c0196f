"""Turns samples into the cells of a Markdown table."""

from collections.abc import Iterable, Sequence
from math import ceil


def percentile(samples: Sequence[float], percent: int) -> float:
    return sorted(samples)[ceil(len(samples) * percent / 100) - 1]


def duration(secs: float) -> str:
    return f"{secs:.2f} s" if secs >= 1 else f"{secs * 1000:.{2 if secs < 0.01 else 1}f} ms"


def ratio(value: float, base: float) -> str:
    return f"{value / base:.2f}x"


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else '**missed**'}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
