"""The caller's tmux sessions. Jobs never depend on them."""

import subprocess
import time

_NEW_SESSION_SECS = 2.0


def _tmux(*arguments: str) -> str | None:
    try:
        result = subprocess.run(["tmux", "-u", *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        return None
    return None if result.returncode else result.stdout.decode(errors="replace")


def session_names() -> set[str]:
    return set((_tmux("list-sessions", "-F", "#{session_name}") or "").splitlines())


def await_session(name: str, may_come: bool) -> bool:
    """A job's session is made just after the job starts."""
    deadline = time.monotonic() + _NEW_SESSION_SECS * may_come
    while name not in session_names():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def close_session(name: str) -> bool:
    return _tmux("kill-session", "-t", f"={name}") is not None
