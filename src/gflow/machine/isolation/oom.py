"""Whom the kernel kills when the whole machine runs out of memory. Standard library only.

It picks the process with the highest score: its memory in thousandths of the machine's, plus its adjustment. Children
inherit the adjustment, and only root can lower it.
"""

from contextlib import suppress

DAEMON_ADJUSTMENT = -900

_FILE = "/proc/self/oom_score_adj"
# Runs a user's program without the protection that it would inherit from the daemon.
UNPROTECTED = ["/bin/sh", "-c", f'{{ echo 0 > {_FILE}; }} 2>/dev/null; exec "$@"', "sh"]


def adjustment_for(claimed_mb: int, machine_mb: int) -> int:
    """With this a job is scored only by what it uses beyond its claim. It still comes before the daemon."""
    return max(DAEMON_ADJUSTMENT + 1, -1000 * claimed_mb // machine_mb)


def is_protected() -> bool:
    try:
        with open(_FILE) as file:
            return int(file.read()) < 0
    except OSError:
        return False


def adjust(adjustment: int) -> None:
    """Does nothing where this process may not."""
    with suppress(OSError), open(_FILE, "wb", buffering=0) as file:
        file.write(b"%d" % adjustment)
