"""Sending a submission, to a daemon that may have to be started first."""

from __future__ import annotations

from gflow.cli.program import warn
from gflow.client.client import Client
from gflow.client.transport import NoDaemon

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json


def submit(client: Client, job: Json, tasks: list[Json] | None, environment: dict[bytes, bytes]) -> Json:
    try:
        reply = client.submit(job, tasks, environment)
    except NoDaemon:
        from gflow.cli.daemon_control import start_if_nobody_set_one_up

        if not start_if_nobody_set_one_up(client):
            raise
        reply = client.submit(job, tasks, environment)
    warn(reply["warnings"])
    return reply
