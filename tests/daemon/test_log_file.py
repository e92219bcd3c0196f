import os

import pytest

from gflow.daemon.log_file import LogFile


@pytest.mark.parametrize(
    "content", [b"", b"\n", b"a", b"a\nb", b"a\nb\n", b"\n\n\n", (b"x" * 100_000 + b"\n") * 8], ids=len
)
@pytest.mark.parametrize("lines", [1, 2, 5, 100])
def test_last_lines_are_those_that_a_split_gives(tmp_path, content, lines):
    (tmp_path / "log").write_bytes(content)
    with LogFile.open(bytes(tmp_path / "log")) as log:
        assert content[log.start_of_last(lines) :] == b"".join(content.splitlines(keepends=True)[-lines:])


def test_what_is_no_plain_file_is_no_log(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert [LogFile.open(bytes(tmp_path / name)) for name in ("fifo", ".", "missing")] == [None] * 3
