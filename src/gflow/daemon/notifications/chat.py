"""Sending notices to Slack, Telegram, ntfy and whatever else Apprise knows."""

import asyncio
import json
import re
from contextlib import suppress

from gflow.daemon.notifications import wording
from gflow.daemon.notifications.endpoint import Endpoint, Undelivered
from gflow.daemon.notifications.notices import OutboxMessage
from gflow.daemon.notifications.settings import AppriseSettings
from gflow.interpreter import module_command
from gflow.model.states import State

_TONES = {State.FINISHED: "success", State.FAILED: "failure", State.TIMEOUT: "failure"}


def _inert(text: str) -> str:
    """So that a job's name cannot call on `@everyone` or `<!channel>`, or dress up a link."""
    return re.sub(r"(@|<(?=[!#@]|\w+:)|\](?=\())", "\\1\u200b", text)


class Chat(Endpoint):
    max_connections = 1

    def __init__(self, name: str, settings: AppriseSettings) -> None:
        super().__init__(name, settings, settings.url)
        self._url = settings.url

    async def _send(self, message: OutboxMessage, log_tail: str | None) -> str:
        notice = message.notice
        job = notice.sweep.failures[0] if notice.sweep and notice.sweep.failures else notice.job
        order = {
            "url": self._url,
            "title": _inert(wording.subject(notice)),
            "body": _inert(wording.body(notice)),
            "tone": "warning" if notice.warning else _TONES.get(job.state, "info") if job else "info",
        }
        child = await asyncio.create_subprocess_exec(
            *module_command("gflow.daemon.notifications.apprise_sender"),
            stdin=asyncio.subprocess.PIPE,  # anyone can read a command line
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            answer, _ = await child.communicate(json.dumps(order).encode())
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        if child.returncode:
            raise Undelivered(f"Apprise ended with status {child.returncode}")
        result = json.loads(answer)
        if not result["sent"]:
            raise Undelivered(result["text"], result["is_final"])
        return str(result["text"])
