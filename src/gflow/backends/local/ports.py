"""A rendezvous port for each running job, so that two `torchrun` jobs do not meet."""

import socket
from collections.abc import Container

_FIRST, _COUNT = 20000, 9000  # below the kernel's ephemeral range, and below torch's default of 29500
_TRIES = 200


def free_port(job_id: int, taken: Container[int | None]) -> int | None:
    for offset in range(_TRIES):
        port = _FIRST + (job_id + offset) % _COUNT
        if port not in taken:
            try:
                with socket.socket() as probe:
                    probe.bind(("", port))
            except OSError:
                continue
            return port
    return None
