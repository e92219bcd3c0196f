"""Sending a submission from a command."""

from __future__ import annotations

from gflow.cli.program import warn
from gflow.client.client import ApiClient
from gflow.client.submitting import submit_or_start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json


def submit(client: ApiClient, job: Json, tasks: list[Json] | None, environment: dict[bytes, bytes]) -> Json:
    reply = submit_or_start(client, job, tasks, environment)
    warn(reply["warnings"])
    return reply
