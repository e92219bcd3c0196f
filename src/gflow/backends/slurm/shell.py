"""Writing calls to the functions of login.sh. The text is ASCII whatever the values hold, so no locale misreads it."""

import os
import shlex
from functools import cache

from gflow.model.text.encoding import to_bytes

_ESCAPED = [chr(byte) if 32 <= byte < 127 and chr(byte) not in "'\\" else f"\\x{byte:02x}" for byte in range(256)]


def escaped(data: bytes) -> str:
    """What `printf %b` turns back into these bytes."""
    return "".join(map(_ESCAPED.__getitem__, data))


def quote(value: object) -> str:
    text = str(value)
    return shlex.quote(text) if text.isascii() and text.isprintable() else f"$'{escaped(to_bytes(text))}'"


def call(*words: object) -> str:
    return " ".join(map(quote, words)) + "\n"


def assign(**values: object) -> str:
    """A list becomes an array; None and False become empty."""
    return "".join(
        f"{name}=({' '.join(map(quote, value))})\n"
        if isinstance(value, list)
        else f"{name}={quote('' if value is None or value is False else value)}\n"
        for name, value in values.items()
    )


@cache
def source(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name), encoding="ascii") as file:
        return file.read()
