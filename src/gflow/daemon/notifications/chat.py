"""Sending notices to Slack, Telegram, ntfy and whatever else Apprise knows."""

import asyncio
import json
from contextlib import suppress

from gflow.daemon.notifications import wording
from gflow.daemon.notifications.endpoint import Endpoint, Undelivered, asked_wait
from gflow.daemon.notifications.notices import OutboxMessage
from gflow.daemon.notifications.settings import AppriseSettings
from gflow.interpreter import module_command
from gflow.model.states import State

_TONES = {State.FINISHED: "success", State.FAILED: "failure", State.TIMEOUT: "failure"}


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
            "title": wording.for_chat(wording.subject(notice)),
            "body": wording.for_chat(wording.body(notice)),
            "parts_sent": message.parts_sent,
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
            raise Undelivered(
                result["text"], result["is_final"], asked_wait(result["retry_after"]), parts_sent=result["parts_sent"]
            )
        return str(result["text"])
