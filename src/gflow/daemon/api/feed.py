"""Passing bytes to many readers without ever waiting for one."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

MAX_BACKLOG_BYTES = 32 << 20


class Reader:
    def __init__(self, disconnect: Callable[[], None]) -> None:
        self._disconnect = disconnect
        self._chunks: deque[bytes] = deque()
        self._backlog = 0
        self._news = asyncio.Event()
        self.is_closed = False

    def offer(self, chunks: Sequence[bytes]) -> None:
        """Only what it has not yet taken counts against a reader, so one burst of any size drops nobody."""
        if self._backlog > MAX_BACKLOG_BYTES:
            self.close()
        elif not self.is_closed:
            self._chunks += chunks  # all readers share these objects, so more readers take no more memory
            self._backlog += sum(map(len, chunks))
            self._news.set()

    def close(self) -> None:
        if self._chunks:  # it may be stuck in a write
            self._disconnect()
        self._chunks.clear()
        self._backlog, self.is_closed = 0, True
        self._news.set()

    async def take(self, seconds: float) -> bytes | None:
        """None if nothing came in that time, or if it was closed."""
        if not self._chunks and not self.is_closed:
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._news.wait()
        if not self._chunks:
            return None
        self._backlog -= len(self._chunks[0])
        return self._chunks.popleft()
