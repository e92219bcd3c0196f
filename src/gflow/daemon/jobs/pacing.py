"""Long work on the event loop, done so that the scheduler and other callers go on."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

_T = TypeVar("_T")

_TURN_SECS = 0.002  # a request takes several rounds of the loop, and waits for one turn in each


async def paced(pieces: Iterable[_T]) -> AsyncIterator[_T]:
    """Others run only between one piece's use and the making of the next, so a piece is never stale."""
    began = time.monotonic()
    for piece in pieces:
        yield piece
        if time.monotonic() - began > _TURN_SECS:
            await asyncio.sleep(0)
            began = time.monotonic()
