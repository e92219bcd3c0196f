"""Reading a script that a request names without sending its text."""

import asyncio
import os
import stat

from gflow.model.limits import MAX_SCRIPT_BYTES
from gflow.model.script import normalized


def _read(path: bytes) -> bytes | None:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return None
            text = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError:
        return None
    return normalized(text) if len(text) <= MAX_SCRIPT_BYTES else None


async def read_script(path: bytes) -> bytes | None:
    """None if it cannot be read now. In a thread, because the file may be on a server that does not answer."""
    return await asyncio.to_thread(_read, path) if os.path.isabs(path) else None
