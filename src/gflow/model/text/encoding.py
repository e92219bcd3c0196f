"""Text that may not be UTF-8, and text that must be safe to show.

Paths, arguments and variables are bytes to the system. In Python they are `str` with surrogate
escapes; on the wire they are a string, or `{"base64": ...}` where the bytes are not UTF-8.
"""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))} | {
    0x09: "\\t",
    0x0A: "\\n",
    0x0D: "\\r",
    **{code: f"\\u{code:04x}" for code in (*range(0x2028, 0x202F), *range(0x2066, 0x206A))},  # line ends, reordering
    **{0xDC00 + byte: f"\\x{byte:02x}" for byte in range(0x80, 0x100)},
}


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def readable(data: bytes) -> str:
    """For replies, where bytes that are not UTF-8 cannot travel in gflow's string fields."""
    return data.decode("utf-8", "replace")


def to_wire(text: str) -> str | dict[str, str]:
    if text.isascii():
        return text
    data = to_bytes(text)
    try:
        return data.decode()
    except UnicodeDecodeError:
        from binascii import b2a_base64

        return {"base64": b2a_base64(data, newline=False).decode()}


def printable(text: str) -> str:
    """One line with no control characters, so that nobody's text can drive another's terminal."""
    return text if text.isprintable() else text.translate(_CONTROLS)
