"""A log as a reader without a terminal should get it."""

import re

from gflow.model.text.encoding import readable

_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movements
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles and links
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)


_LINE_END = re.compile(rb"\n|\r(?<=[^\r\n]\r)(?![\r\n])")  # each begins with a plain byte, which is quick to find


def line_ends(data: bytes) -> list[int]:
    """The position after each. A carriage return within a line counts, so each state of a progress bar is a line."""
    return [match.end() for match in _LINE_END.finditer(data)] if b"\n" in data or b"\r" in data else []


def without_escapes(data: bytes) -> str:
    return _ESCAPES.sub("", readable(data))


def plain_lines(data: bytes) -> list[str]:
    """Without escapes, and with only the last state of each progress bar."""
    lines = without_escapes(data).removesuffix("\n").split("\n") if data else []
    return [line.rstrip().rpartition("\r")[2] for line in lines]


def end_of(text: str, max_bytes: int) -> str:
    data = text.encode()
    return data[max(0, len(data) - max_bytes) :].decode(errors="ignore")
