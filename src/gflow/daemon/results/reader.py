"""Reading on in one of a job's files. Run as a program, it does a long stretch at low priority, outside the daemon."""

import asyncio
import os
import sys

import msgspec
from msgspec import Struct

from gflow.daemon.results.parsing import Progress, read_json_lines, read_text
from gflow.interpreter import module_command
from gflow.machine.limited_log import read_part

LOG, ERROR_LOG, JSON_LINES = range(3)
_CHUNK_BYTES, _STRETCH_BYTES = 1 << 20, 32 << 20
_NICENESS = 10


class Stretch(Struct):
    progress: Progress
    source: int
    names: list[str]
    size: int
    is_final: bool
    """The file grows no more, so a last line without its end counts."""

    def take(self, data: bytes, is_full: bool) -> bool:
        """Takes what follows the offset, and returns whether it got further. A line that fills it all is cut."""
        offsets = self.progress.offsets
        is_all = self.is_final and offsets[self.source] + len(data) >= self.size
        end = len(data) if is_all else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 or len(data) * is_full
        if self.source == JSON_LINES:
            read_json_lines(self.progress, data[:end])
        else:
            read_text(self.progress, data[:end], self.names)
        offsets[self.source] += end
        return end > 0


async def read_elsewhere(stretch: Stretch, descriptor: int) -> Progress:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *module_command(__name__, str(descriptor)), stdin=pipe, stdout=pipe, pass_fds=[descriptor]
    )
    try:
        output, _ = await process.communicate(msgspec.msgpack.encode(stretch))
    finally:
        if process.returncode is None:
            process.kill()
    return msgspec.msgpack.decode(output, type=Progress)


def main() -> None:
    os.nice(_NICENESS)
    descriptor, stretch = int(sys.argv[1]), msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Stretch)
    offsets, source = stretch.progress.offsets, stretch.source
    end = min(stretch.size, offsets[source] + _STRETCH_BYTES)
    while offsets[source] < end:
        offsets[source], data, _ = read_part(
            descriptor, offsets[source], min(_CHUNK_BYTES, stretch.size - offsets[source])
        )
        if not stretch.take(data, is_full=offsets[source] + len(data) < stretch.size):
            break
    sys.stdout.buffer.write(msgspec.msgpack.encode(stretch.progress))


if __name__ == "__main__":
    main()
