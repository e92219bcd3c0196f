"""Rows for a terminal or a spreadsheet. Users' text stays text in both."""

import os
import re
import sys
from collections.abc import Iterable, Sequence

from gflow.model.text import printable


def use_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def aligned(rows: Iterable[Sequence[str]]) -> list[list[str]]:
    """Every cell made printable, and padded to the width of its column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    return [[cell + " " * (width - width_of(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells]


def render(rows: Iterable[Sequence[str]], gap: int = 3) -> str:
    """gflow's layout, in which each line begins and ends with a space."""
    return "".join(f" {(' ' * gap).join(row)} \n" for row in aligned(rows))


def _inert(cell: str) -> str:
    """A spreadsheet would take these for formulas. A number, and the `-` of an empty cell, are none."""
    if cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-|[-+][0-9.]+(?:[eE][-+]?[0-9]+)?", cell):
        return f"'{cell}"
    return cell


def write_csv(rows: Iterable[Sequence[str]]) -> None:
    import csv

    clean = printable if sys.stdout.isatty() else str
    csv.writer(sys.stdout, lineterminator="\n").writerows([_inert(clean(cell)) for cell in row] for row in rows)
