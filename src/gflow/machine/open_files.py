"""The limit on open files. A shell's is often 1,024: too few for the daemon, but what its jobs expect."""

import resource
from contextlib import suppress

INHERITED = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

_WANTED = (65536, 10240)  # macOS calls its hard limit unlimited, and may grant only the second


def set_limit(soft: int) -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def raise_limit() -> int:
    """Returns the limit that now holds."""
    for wanted in _WANTED:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            set_limit(wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _WANTED[0] if soft == resource.RLIM_INFINITY else soft
