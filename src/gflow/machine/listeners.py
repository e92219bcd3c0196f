"""Which ports are listened on."""

import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

_LISTEN = "0A"


def listened_on(owners: Mapping[int, int]) -> set[int]:
    """Of these ports, those on which their owner's uid listens, or ours, or root's as for a container. Blocks."""
    if sys.platform != "linux":
        return set(filter(_accepts, owners))
    # Reading the table makes no connection, which a debugger would take for its one client.
    return {port for port, uid in _listeners() if port in owners and uid in (owners[port], os.geteuid(), 0)}


def _listeners() -> Iterator[tuple[int, int]]:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as lines:
            next(lines)
            for fields in map(str.split, lines):
                if fields[3] != _LISTEN:  # the kernel lists the listeners first
                    break
                yield int(fields[1].rpartition(":")[2], 16), int(fields[7])


def _accepts(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("localhost", port), timeout=1):
        return True
    return False
