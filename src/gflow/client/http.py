"""As much of HTTP/1.1 as the daemon speaks. `http.client` alone would double a command's start-up time."""

from __future__ import annotations

import _socket
import io
import re
from collections.abc import Iterator, Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_MAX_LINE = 1 << 16
_CHUNK = 1 << 18


def target(path: str, query: Mapping[str, object]) -> str:
    given = {name: str(v).lower() if isinstance(v, bool) else v for name, v in query.items() if v is not None}
    if not given:
        return path
    if re.fullmatch(r"[A-Za-z0-9_,.-]*", "".join(map(str, given.values()))):  # which saves a slow import
        return f"{path}?{'&'.join(f'{name}={value}' for name, value in given.items())}"
    from urllib.parse import quote, urlencode

    return f"{path}?{urlencode(given, safe=',', errors='surrogateescape', quote_via=quote)}"


class _Incoming(io.RawIOBase):
    def __init__(self, connected: _socket.socket) -> None:
        self._socket = connected

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        return self._socket.recv_into(buffer)


class Connection:
    """Its methods raise `OSError` when the connection breaks or the peer does not speak HTTP."""

    def __init__(self, connected: _socket.socket, host: str, token: str | None = None) -> None:
        self.socket = connected
        self._head = f"Host: {host}\r\n" + (f"Authorization: Bearer {token}\r\n" if token else "")
        self._reader = io.BufferedReader(_Incoming(connected), 1 << 16)
        self.status = 0
        self.headers: dict[str, str] = {}

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *exception: object) -> None:
        self._reader.close()
        self.socket.close()

    def request(self, method: str, path: str, body: bytes | None = None, key: str | None = None) -> None:
        """Sends a request and reads the reply's status and headers."""
        head = f"{method} {path} HTTP/1.1\r\n{self._head}" + (f"Idempotency-Key: {key}\r\n" if key else "")
        if body is not None:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        try:
            self.socket.sendall(f"{head}\r\n".encode() + (body or b""))
        except (BrokenPipeError, ConnectionResetError):
            pass  # a refusal may have come before the whole body was sent
        words = self._line().split(None, 2)
        if len(words) < 2 or not words[0].startswith(b"HTTP/") or not words[1].isdigit():
            raise ConnectionError("the reply is not HTTP")
        self.status, self.headers = int(words[1]), {}
        while line := self._line().strip():
            name, _, value = line.decode("latin-1").partition(":")
            self.headers[name.lower()] = value.strip()

    def chunks(self) -> Iterator[bytes]:
        """The reply's body, as it arrives."""
        try:
            if self.headers.get("transfer-encoding") == "chunked":
                while size := int(self._line(), 16):
                    yield self._exactly(size)
                    self._line()
                self._line()
            elif "content-length" in self.headers:
                yield self._exactly(int(self.headers["content-length"]))
            else:
                yield from iter(lambda: self._reader.read1(_CHUNK), b"")
        except ValueError:
            raise ConnectionError("the reply is not HTTP") from None

    def body(self) -> bytes:
        return b"".join(self.chunks())

    def _line(self) -> bytes:
        line = self._reader.readline(_MAX_LINE)
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection was closed")
        return line

    def _exactly(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise ConnectionError("the connection was closed")
        return data
