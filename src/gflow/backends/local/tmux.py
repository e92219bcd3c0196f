"""A tmux session for each job, as a way to look at it. Nothing here can affect the job."""

import asyncio
import json
import logging

from gflow.backends.local.interpreter import bare_command
from gflow.backends.local.viewer import View

log = logging.getLogger(__name__)

_PATIENCE_SECS = 10


class Sessions:
    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()

    async def open(self, name: str, view: View) -> None:
        # As hex, because tmux reads `#` and `;` in its arguments.
        viewer = [*bare_command("viewer"), json.dumps(view).encode().hex()]
        window = ("-n", name, "--", *viewer)
        async with self._one_at_a_time:
            # The session exists if the job ran before, or if an older queue used the name.
            for command in (("new-session", "-d", "-s", name), ("new-window", "-t", f"={name}:")) * 2:
                complaint = await _tmux(*command, *window)
                if complaint is None:
                    return
        log.warning("No tmux session for %s: %s", name, complaint)

    async def close(self, name: str) -> None:
        async with self._one_at_a_time:
            await _tmux("kill-session", "-t", f"={name}")


async def _tmux(*arguments: str) -> str | None:
    """Returns the complaint, if any."""
    nothing = asyncio.subprocess.DEVNULL
    try:
        tmux = await asyncio.create_subprocess_exec(
            "tmux", *arguments, stdin=nothing, stdout=nothing, stderr=asyncio.subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        return f"cannot run tmux: {error.strerror}"
    try:
        async with asyncio.timeout(_PATIENCE_SECS):
            _, complaint = await tmux.communicate()
    except TimeoutError:
        tmux.kill()
        return "tmux did not answer"
    return complaint.decode(errors="replace").strip() if tmux.returncode else None
