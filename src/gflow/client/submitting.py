"""Sending a submission, to a daemon that may have to be started first."""

from __future__ import annotations

from collections.abc import Callable

from gflow.client.client import ApiClient
from gflow.client.transport import NoDaemon

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json


def with_a_daemon(client: ApiClient, call: Callable[[], Json]) -> Json:
    try:
        return call()
    except NoDaemon:
        from gflow.client.daemon_control import start_if_nobody_set_one_up

        if not start_if_nobody_set_one_up(client):
            raise
        return call()


def submit_or_start(client: ApiClient, job: Json, tasks: list[Json] | None, environment: dict[bytes, bytes]) -> Json:
    return with_a_daemon(client, lambda: client.submit(job, tasks, environment))
