import pytest

from gflow.model.textfile import decode_text

WIDE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("text", ["a", "lr,tag\n0.1,café\n", "tag\n一个模型🙂\n"])
def test_unicode_with_and_without_a_mark(encoding, mark, text):
    assert decode_text((mark + text).encode(encoding)) == text


def test_other_bytes_are_windows_1252():
    assert decode_text(b"caf\xe9 \x80 \x93x\x94 \x81") == "café € “x” \x81"


def test_line_endings():
    assert decode_text(b"a\r\nb\rc\n\r\n") == "a\nb\nc\n\n"


def test_damage_does_not_change_the_marked_encoding():
    assert decode_text("\ufeffé".encode() + b"\xff") == "é\ufffd"
    assert decode_text("ab".encode("utf-16")[:-1]) == "a\ufffd"


def test_a_stray_zero_byte_is_not_utf_16():
    assert decode_text(b"name,value\nfirst,a\0b\n\n") == "name,value\nfirst,a\0b\n\n"


def test_empty():
    assert decode_text(b"") == ""
    assert decode_text(b"\xef\xbb\xbf") == ""
