"""Reading requests' bodies, so that those which stall hold little memory and delay no other account."""

import asyncio
from collections import Counter, defaultdict

from aiohttp import web

_SMALL_BYTES = 256 << 10
_YIELD_AFTER_SECS, _GIVE_UP_AFTER_SECS = 2, 120


class Uploads:
    """Each account sends one large body at a time. Its others wait unread, in their senders' memory."""

    def __init__(self) -> None:
        self._turns = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._begun = Counter[int]()

    async def read(self, request: web.Request, uid: int, max_bytes: int) -> bytearray:
        """It stops once it has more than `max_bytes`."""
        data = bytearray()
        while len(data) <= _SMALL_BYTES and (chunk := await request.content.readany()):
            data += chunk
        if request.content.at_eof():
            return data
        self._begun[uid] += 1
        try:
            async with self._turns[uid]:
                while len(data) <= max_bytes and (chunk := await self._next_chunk(request, uid)):
                    data += chunk
            return data
        except BaseException:
            data.clear()  # or the traceback would keep it until the next collection of garbage
            raise
        finally:
            self._begun[uid] -= 1

    async def _next_chunk(self, request: web.Request, uid: int) -> bytes:
        silent_secs = 0
        while silent_secs < (_YIELD_AFTER_SECS if self._begun[uid] > 1 else _GIVE_UP_AFTER_SECS):
            try:
                async with asyncio.timeout(1):
                    return await request.content.readany()
            except TimeoutError:
                silent_secs += 1
        raise web.HTTPRequestTimeout(text=f"The request's body stopped arriving for {silent_secs} s; send it again")
