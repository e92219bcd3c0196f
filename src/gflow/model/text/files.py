"""A script's text as a Unix interpreter needs it."""

from gflow.model.textfile import decode_text


def normalized(data: bytes) -> bytes:
    """Undoes what Windows editors do: a byte-order mark, UTF-16, CRLF. Any other script stays as it is."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data[:4]:
        return decode_text(data).encode()
    data = data.removeprefix(b"\xef\xbb\xbf")
    if b"\n" not in data:
        return data.replace(b"\r", b"\n")
    # A file that begins with plain line ends and has CRLF further on may hold it as data.
    return data.replace(b"\r\n", b"\n") if data.partition(b"\n")[0].endswith(b"\r") else data
