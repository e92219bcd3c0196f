"""The accounts' side: submitting and cancelling until the daemon has answered, over connections that break."""

import asyncio
import json
import shlex
import uuid
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any

from chaos.evidence import Evidence
from chaos.stage import Stage
from chaos.workload import Order, orders

_AGAIN_SECS = 0.05
_DROPPED_SHARE = 0.1


class Refused(Exception):
    pass


class Client:
    def __init__(self, stage: Stage, seen: Evidence, user: str, seed: int) -> None:
        self._stage, self._seen, self._user, self._seed = stage, seen, user, seed
        self._random = Random(f"{seed} client {user}")

    async def call(self, method: str, path: str, body: object = None, accepted: tuple[int, ...] = (200, 201)) -> Any:
        """Repeats the request, under one key, until a whole reply has come."""
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.0\r\nHost: localhost\r\nIdempotency-Key: {uuid.uuid4().hex}\r\n"
        request = f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        while True:
            try:
                if method != "GET" and self._random.random() < _DROPPED_SHARE:
                    await self._drop(request)
                head, _, text = (await self._exchange(request)).decode().partition("\r\n\r\n")
                status = int(head[9:12])
                if status not in accepted:
                    raise Refused(f"{method} {path} of {self._user} got {status}: {text[:200]}")
                return json.loads(text)
            except ConnectionRefusedError:
                pass
            except (OSError, ValueError):
                self._seen.tally["replies lost to a kill"] += method != "GET"
            await asyncio.sleep(_AGAIN_SECS)

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        connection = self._stage.socket_of(self._user)
        connection.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", self._stage.lab.port))
        except BaseException:
            connection.close()
            raise
        return await asyncio.open_connection(sock=connection)

    async def _exchange(self, request: bytes) -> bytes:
        reader, writer = await self._connect()
        try:
            writer.write(request)
            return await reader.read()
        finally:
            writer.close()

    async def _drop(self, request: bytes) -> None:
        """Hangs up within the request, or before it has read the reply."""
        _, writer = await self._connect()
        writer.write(request[: self._random.choice((None, None, self._random.randrange(len(request))))])
        await asyncio.sleep(self._random.choice((0, 0.001, 0.005, 0.02)))
        writer.transport.abort()
        self._seen.tally["clients dropped"] += 1

    async def work(self, may_submit: Callable[[Order], Awaitable[bool]]) -> None:
        async with asyncio.TaskGroup() as cancellations:
            for order in orders(self._seed, self._user):
                if not await may_submit(order):
                    return
                self._seen.orders.append(order)
                order.ids = await (self._by_command if order.by_command else self._over_http)(order)
                if order.ends_as == "Cancelled":
                    cancellations.create_task(self._cancel(order, self._random.uniform(0, 2)))

    async def _over_http(self, order: Order) -> list[int]:
        job = order.fields | {
            "command": shlex.join(order.words(self._stage.directory)),
            "run_name": order.mark,
            "run_dir": str(self._stage.directory),
            "submitted_by": self._user,
            "environment": self._stage.lab.env,
            "dependencies": [_as_dependency(order.after)] if order.after else [],
            "auto_cancel_on_dependency_failure": True,
        }
        tasks = [{"task_id": index} for index in range(order.tasks)]
        reply = await self.call("POST", "/submissions", {"job": job, "tasks": tasks})
        return [job["id"] for job in reply["jobs"]]

    async def _by_command(self, order: Order) -> list[int]:
        options = ["--parsable", "--name", order.mark, "--gpus", order.fields["gpus"]]
        options += ["--depends-on", _as_dependency(order.after)] if order.after else []
        while True:
            process = self._stage.spawn(self._user, "gbatch", *options, *order.words(self._stage.directory))
            output, errors = await asyncio.to_thread(process.communicate)
            if process.returncode == 0:
                return [int(output)]
            if "Could not connect" not in errors and "No answer" not in errors:
                raise Refused(f"gbatch of {order.mark}: {errors}")
            self._seen.tally["commands that gave up"] += 1
            if "took effect" in errors and (found := await self.call("GET", f"/jobs?name={order.mark}")):
                return [found[0]["id"]]

    async def _enter(self, job_id: int) -> None:
        """The command leaves a process behind, which must end with the job."""
        command = 'setsid sleep 3600 >/dev/null 2>&1 </dev/null & echo "$GFLOW_JOB_ID $UID"'
        while (state := (await self.call("GET", f"/jobs/{job_id}"))["state"]) in ("Queued", "Running"):
            if state == "Running":
                process = self._stage.spawn(self._user, "gjob", "exec", job_id, "--", command)
                output, _ = await asyncio.to_thread(process.communicate)
                if process.returncode == 0:
                    self._seen.entered.append((job_id, self._user, output.strip()))
                    return
            await asyncio.sleep(10 * _AGAIN_SECS)

    async def _cancel(self, order: Order, after_secs: float) -> None:
        job_id = order.ids[0]
        await (self._enter(job_id) if order.is_entered else asyncio.sleep(after_secs))
        await self.call("POST", f"/jobs/{job_id}/cancel", accepted=(200, 409))


def _as_dependency(order: Order) -> str:
    return f"sweep:{order.ids[0]}" if order.tasks > 1 else str(order.ids[0])
