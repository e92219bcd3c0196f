"""The daemon's routes as methods. Arguments and results are the wire's own dictionaries."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator

from gflow import resource_limits
from gflow.client.http import Connection, target
from gflow.client.transport import ConnectionLost, NoDaemon, Transport
from gflow.config.sources import Config
from gflow.model.errors import Invalid, NotFound
from gflow.model.text.encoding import from_bytes, to_wire
from gflow.model.text.references import parse_reference, parse_references

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]

_RECONNECT_EVERY_SECS = 0.1
_FIRST_REPORT_SECS = 5


def current_user() -> str:
    """The name that jobs are counted under. People who share an account tell themselves apart by it."""
    name = os.environ.get("USER") or os.environ.get("USERNAME")
    if not name:
        import pwd

        try:
            name = pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            name = "unknown"
    return name.encode(errors="replace").decode()


def seconds_of(value: Json) -> float:
    """Of a Time or a Duration."""
    suffix = "" if "secs" in value else "_since_epoch"
    return float(value[f"secs{suffix}"] + value[f"nanos{suffix}"] / 1e9)


def wire_time(seconds: float) -> Json:
    return {"secs_since_epoch": int(seconds), "nanos_since_epoch": int(seconds % 1 * 1e9)}


def wire_duration(seconds: int) -> Json:
    return {"secs": seconds, "nanos": 0}


def run_time(job: Json, now: float) -> float | None:
    if job["started_at"] is None:
        return None
    return (now if job["finished_at"] is None else seconds_of(job["finished_at"])) - seconds_of(job["started_at"])


def exit_status(job: Json) -> int | None:
    """As a shell reports it."""
    status: int | None = 128 + job["signal"] if job.get("signal") else job.get("exit_code")
    return status


def _time_until(deadline: float | None, at_least: float) -> float | None:
    return None if deadline is None else min(max(deadline - time.monotonic(), at_least), 86400)


class ApiClient:
    def __init__(self, config: Config) -> None:
        self.config, self.transport, self.user = config, Transport(config), current_user()
        self.call = self.transport.call

    def submit(self, job: Json, tasks: list[Json] | None, environment: dict[bytes, bytes]) -> Json:
        """The environment holds secrets, so it goes only to a daemon that this account trusts."""
        trusted = False

        def body_for(connection: Connection) -> Json:
            nonlocal trusted
            trusted, sent = self.transport.is_trusted(connection), {**job, "submitted_by": self.user}
            if trusted:
                sent["environment"] = [to_wire(from_bytes(b"=".join(pair))) for pair in environment.items() if pair[0]]
            if self.transport.is_local:  # those of a laptop would say nothing about the server
                sent["resource_limits"] = resource_limits.soft_limits()
            return {"job": sent, "tasks": tasks}

        reply: Json = self.transport.call_with("POST", "/submissions", body_for)
        if not trusted and not self.transport.is_local:
            reply["warnings"].append("the connection is not encrypted, so the job does not get your environment")
        elif not trusted:
            reply["warnings"].append(
                "the daemon is another account's, so the job does not get your environment;"
                " to send it, name that account in client.trusted_users"
            )
        return reply

    def jobs(self, brief: object = False, **filters: object) -> list[Json]:
        """`id` takes any list of references; `state`, `user` and `name` take comma lists."""
        try:
            found: list[Json] = self.call(
                "GET", f"/jobs{'/brief' if brief else ''}", query=filters | {"caller": self.user}
            )
        except Invalid:
            if not brief:
                raise
            return self.jobs(**filters)  # an older daemon takes the word for an id
        return found

    def job(self, reference: str) -> Json:
        parsed = parse_reference(reference)
        if parsed.sweep or parsed.first != parsed.last:
            raise Invalid(f"{reference!r} may name several jobs, and this takes one; give an id or @")
        found = self.jobs(id=reference)
        if not found:
            raise NotFound(f"Job {parsed.first} not found")
        return found[0]

    def act(self, verb: str, ids: str, **details: object) -> Json:
        """`cancel`, `hold`, `release`, `update` or `redo`, for a list of references."""
        parse_references(ids)
        reply: Json = self.call("POST", f"/jobs/{verb}", {"ids": ids, "user": self.user, **details})
        return reply

    def progress(self, ids: str, patient: bool = False, deadline: float | None = None) -> Iterator[Json | None]:
        """Reports until the jobs have ended, through restarts of the daemon; None while it is away.

        Unless `patient`, it is an error if the daemon is away from the start. At the monotonic `deadline` the
        caller gets a turn, even if the daemon is silent.
        """
        while True:
            try:
                silence = _time_until(deadline, _FIRST_REPORT_SECS)
                with self._stream("/jobs/wait", silence, not patient, ids=ids, user=self.user) as connection:
                    pending = b""
                    for chunk in self._chunks(connection):
                        *lines, pending = (pending + chunk).split(b"\n")
                        for report in map(json.loads, lines):
                            ids, patient = report["ids"], True
                            yield report
                            if report["done"]:
                                return
                            connection.socket.settimeout(_time_until(deadline, 0.001))
            except (NoDaemon, ConnectionLost):
                if not patient:
                    raise
            yield None
            time.sleep(_RECONNECT_EVERY_SECS)

    def log(
        self, job_id: int, first: int | None = None, last: int | None = None, follow: bool = False
    ) -> Iterator[bytes]:
        """The log's bytes. Following goes on through restarts of the daemon."""
        offset = 0
        while True:
            try:
                path = f"/jobs/{job_id}/log/raw"
                with self._stream(
                    path, None, not follow, first=first, last=last, offset=offset, follow=follow
                ) as connection:
                    offset, last = int(connection.headers["x-log-offset"]), None
                    for chunk in self._chunks(connection):
                        offset += len(chunk)
                        first = first and first - chunk.count(b"\n")
                        yield chunk
                    return
            except (NoDaemon, ConnectionLost):
                if not follow:
                    raise
            time.sleep(_RECONNECT_EVERY_SECS)

    def _stream(self, path: str, silence: float | None, is_only_try: bool, /, **query: object) -> Connection:
        connection = self.transport.connect_patiently() if is_only_try else self.transport.connect()
        try:
            connection.socket.settimeout(silence)
            self.transport.begin(connection, "GET", target(path, query))
        except BaseException as error:
            connection.__exit__()
            raise self.transport.lost(error) if isinstance(error, OSError) else error from None
        return connection

    def _chunks(self, connection: Connection) -> Iterator[bytes]:
        try:
            yield from connection.chunks()
        except OSError as error:
            raise self.transport.lost(error) from None
