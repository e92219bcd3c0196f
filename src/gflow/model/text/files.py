"""The text of files, however an editor or a spreadsheet saved them."""

import io

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def decode_text(data: bytes) -> str:
    """With every line ending as `\\n`, and U+FFFD for what cannot be decoded."""
    import chardet  # slow, so a plain gbatch must not come here

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    return io.TextIOWrapper(io.BytesIO(data), found["encoding"] or "utf-8", "replace").read()


def normalized(data: bytes) -> bytes:
    """A script as a Unix interpreter needs it, without what Windows editors add: a byte-order mark, UTF-16, CRLF."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data[:4]:
        return decode_text(data).encode()
    data = data.removeprefix(b"\xef\xbb\xbf")
    if b"\n" not in data:
        return data.replace(b"\r", b"\n")
    # A file that begins with plain line ends and has CRLF further on may hold it as data.
    return data.replace(b"\r\n", b"\n") if data.partition(b"\n")[0].endswith(b"\r") else data
