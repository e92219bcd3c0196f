"""The text of a file, however an editor or a spreadsheet saved it."""

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (b"\xff\xfe\x00\x00", "utf-32-le"),
    (b"\x00\x00\xfe\xff", "utf-32-be"),
    (b"\xff\xfe", "utf-16-le"),
    (b"\xfe\xff", "utf-16-be"),
    (b"\xef\xbb\xbf", "utf-8"),
)
_UNASSIGNED_IN_1252 = {0xDC00 + byte: byte for byte in b"\x81\x8d\x8f\x90\x9d"}


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with every line ending as `\\n`.

    Never fails. Damage in a file whose mark names its encoding becomes U+FFFD.
    """
    return _decode(data).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    try:
        return data.decode(_guess_encoding(data))
    except UnicodeDecodeError:
        # Windows reads the five unassigned bytes as the control characters of the same number.
        return data.decode("cp1252", "surrogateescape").translate(_UNASSIGNED_IN_1252)


def _guess_encoding(data: bytes) -> str:
    """Tell the wide encodings by where their zero bytes fall; other text has none."""
    head = data[:4096]
    if len(data) % 4 == 0 and head:
        if not any(head[3::4]) and head[2::4].count(0) * 2 > len(head) // 4:
            return "utf-32-le"
        if not any(head[0::4]) and head[1::4].count(0) * 2 > len(head) // 4:
            return "utf-32-be"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(odd - even) * 10 > len(head):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
