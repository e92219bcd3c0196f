"""Redrawing the listing. No mode of the terminal is changed, so there is none to restore however this ends."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from gflow.cli import table
from gflow.model.errors import Unavailable
from gflow.model.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

Frame = Callable[[bool], tuple[str, bool]]
"""Told whether a screenful is enough, it returns the text, and whether that is all of it."""

_HOME, _ERASE_REST_OF_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_RESIZE_CHECK_SECS = 0.2


def _heading(interval: float) -> str:
    now = time.strftime("%Y-%m-%d %H:%M:%S")
    return f"Last updated: {now}  [Refreshing every {interval:g}s. Press Ctrl+C to exit]\n\n"


def _screen_size() -> tuple[int, int]:
    width, height = os.get_terminal_size(sys.stdout.fileno())
    return width or 80, height or 24


def _draw(text: str, is_whole: bool, width: int, height: int) -> None:
    """Writes over the last frame in one piece; clearing it first would flicker."""
    lines, room = text.removesuffix("\n").split("\n"), max(1, height - 1)  # the cursor has the last line
    if len(lines) > room:
        lines[room - 1 :] = [f"… {len(lines) - room + 1}{'' if is_whole else '+'} more lines"]
    # Terminals differ in what erasing does in the last column, so it stays empty.
    body = "".join(f"{table.clipped(line, width - 1)}{_ERASE_REST_OF_LINE}\n" for line in lines)
    sys.stdout.write(f"{_HOME}{body}{_ERASE_BELOW}")
    sys.stdout.flush()


def _on_screen(frame: Frame, interval: float) -> NoReturn:
    sys.stdout.write("\n" * _screen_size()[1])  # what was on the screen scrolls away instead of being lost
    while True:
        try:
            text, is_whole = frame(True)
        except Unavailable as error:
            from textwrap import fill

            text, is_whole = fill(printable(str(error)), max(1, _screen_size()[0] - 1)), True
        text, drawn_for, due = _heading(interval) + text, None, time.monotonic() + interval
        while drawn_for is None or time.monotonic() < due:
            if (size := _screen_size()) != drawn_for:
                _draw(text, is_whole, *size)
                drawn_for = size
            time.sleep(max(0, min(_RESIZE_CHECK_SECS, due - time.monotonic())))


def _in_sequence(frame: Frame, interval: float, is_table: bool) -> NoReturn:
    while True:
        try:
            text = frame(False)[0]
        except Unavailable as error:
            print(f"Warning: {printable(str(error))}", file=sys.stderr)
        else:
            sys.stdout.write(f"{_heading(interval)}{text}\n" if is_table else text)
            sys.stdout.flush()
        time.sleep(interval)


def watch(frame: Frame, interval: float, is_table: bool) -> NoReturn:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        _in_sequence(frame, interval, is_table)
    try:
        _on_screen(frame, interval)
    except KeyboardInterrupt:
        print(f"\r{_ERASE_REST_OF_LINE}", end="", flush=True)  # the echoed ^C
        raise
