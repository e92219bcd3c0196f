"""Which ports are listened on, and whether the server there is still loading."""

import http.client
import os
import socket
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from ipaddress import ip_address

_LISTEN = "0A"
_ANSWER_SECS = 2
_PATHS = ("/health", "/")


def listened_on(owners: Mapping[int, int]) -> dict[int, str]:
    """Of these ports, those on which their owner's uid listens, or ours, or root's as for a container. Blocks.

    Each has an address at which it can be reached.
    """
    if sys.platform != "linux":
        return dict.fromkeys(filter(_accepts, owners), "localhost")
    # Reading the table makes no connection, which a debugger would take for its one client.
    return {port: host for host, port, uid in _listeners() if port in owners and uid in (owners[port], os.geteuid(), 0)}


def is_loading(host: str, port: int) -> bool:
    """Whether it answers with HTTP's 503, as model servers do until their weights are in. Blocks."""
    for path in _PATHS:
        with closing(http.client.HTTPConnection(host, port, timeout=_ANSWER_SECS)) as connection:
            try:
                connection.request("GET", path)
                if connection.getresponse().status == http.client.SERVICE_UNAVAILABLE:
                    return True
            except (OSError, http.client.HTTPException):  # it speaks something else
                return False
    return False


def _listeners() -> Iterator[tuple[str, int, int]]:
    for table in ("/proc/net/tcp6", "/proc/net/tcp"):
        with suppress(FileNotFoundError), open(table) as lines:
            next(lines)
            for fields in map(str.split, lines):
                if fields[3] != _LISTEN:  # the kernel lists the listeners first
                    break
                host, port = fields[1].split(":")
                words = (struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8))
                yield str(ip_address(b"".join(words))), int(port, 16), int(fields[7])


def _accepts(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("localhost", port), timeout=1):
        return True
    return False
