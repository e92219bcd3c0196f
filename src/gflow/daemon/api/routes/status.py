"""Routes that describe the daemon and its GPUs."""

import os
import time
from typing import Literal

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from gflow import __version__
from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, query, reply
from gflow.daemon.api.schemas import wire
from gflow.daemon.api.schemas.gpu_forms import GpuForm, MissingGpu, gpu_forms, missing_gpus
from gflow.daemon.maintenance.housekeeping import TOO_LITTLE_BYTES
from gflow.daemon.server import identity
from gflow.daemon.setup.enforcement import Enforcement, enforcement
from gflow.model.rules import Strategy
from gflow.scheduler.cluster_queue import ClusterQueue
from gflow.scheduler.explain import availability
from gflow.scheduler.explain.drain_notice import drain_notice
from gflow.scheduler.state import QueueState

routes = web.RouteTableDef()


class ReservedCount(Struct):
    id: int
    user: str
    count: int
    end_time: wire.Time


class ClusterForm(Struct):
    name: str
    answering: bool
    detail: str | None
    queued: int
    running: int
    paused: dict[str, str]
    """For each user whose jobs it does not take for now, the reason."""


class InfoQuery(Struct):
    fresh: bool = False
    """Read the GPUs first, unless that was done within the last second."""


class Info(Struct, kw_only=True):
    gpus: list[GpuForm]
    allowed_gpu_indices: tuple[int, ...] | None
    gpu_allocation_strategy: Literal["sequential", "random"]
    """All that gflow's clients can read. `placement` has the strategy's true name."""
    executor: str

    gpu_fault: str | None
    missing_gpus: list[MissingGpu]
    driver_version: str | None
    draining: bool
    drain_notice: str | None
    memory_total_mb: int
    memory_free_mb: int
    unified_memory: bool
    reserved_counts: list[ReservedCount]
    placement: Strategy
    cpus_total: int
    cpus_free: int
    clusters: list[ClusterForm]
    enforcement: Enforcement
    gpu_aliases: dict[str, str]
    known_projects: tuple[str, ...]
    require_project: bool


class Status(Struct, kw_only=True):
    version: str
    pid: int
    uptime_secs: int
    executor: str
    gpu_total: int
    gpu_available: int
    backup_fault: str | None

    draining: bool
    gpu_fault: str | None
    incarnation: str
    store_fault: str | None
    state_dir: str
    takes_dry_run: bool = True
    """An older daemon would ignore `dry_run`, and carry the request out."""
    uid: int


class Health(Struct):
    status: Literal["ok", "low_space", "read_only"]
    pid: int
    detail: str | UnsetType = UNSET


def _cluster_form(queue: QueueState, cluster_queue: ClusterQueue) -> ClusterForm:
    running = sum(queue.sent[job_id].started_at is not None for job_id in cluster_queue.sent)
    return ClusterForm(
        cluster_queue.cluster.name,
        not cluster_queue.fault,
        cluster_queue.fault,
        len(cluster_queue.sent) - running,
        running,
        cluster_queue.paused,
    )


@routes.get("/")
@described("A greeting", reply=str, media="text/plain")
async def greet(request: web.Request) -> web.Response:
    return web.Response(text="Hello, World!")


@routes.get("/health")
@described("Whether the daemon can store changes; 503 with the same shape if not", reply=Health)
async def health(request: web.Request) -> web.Response:
    """The status is `low_space` with under 64 MiB free, and `read_only` while nothing can be stored."""
    fault = request.app[SERVICE].engine.store_fault
    if fault is not None:
        return reply(Health("read_only", os.getpid(), fault), 503)
    housekeeping = request.app[SERVICE].housekeeping
    if (warning := housekeeping.disk_warning) and (housekeeping.free_bytes or 0) < TOO_LITTLE_BYTES:
        return reply(Health("low_space", os.getpid(), warning))
    return reply(Health("ok", os.getpid(), warning or housekeeping.backup_fault or UNSET))


@routes.get("/status")
@described("The daemon's version and condition", reply=Status)
async def status(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    gpus = availability.availability(service.engine.queue)
    return reply(
        Status(
            backup_fault=service.housekeeping.backup_fault,
            version=f"{__version__} (pygflow)",
            pid=os.getpid(),
            uptime_secs=int(time.monotonic() - service.started_at),
            executor=service.settings.executor.type,
            gpu_total=sum(not gpu.is_split for gpu in service.engine.queue.machine.gpus),
            gpu_available=sum(gpus.values()),
            draining=service.engine.queue.controls.draining,
            gpu_fault=service.engine.queue.machine.fault,
            incarnation=service.incarnation,
            store_fault=service.engine.store_fault,
            uid=os.geteuid(),
            state_dir=service.state.root.encode(errors="replace").decode(),
        )
    )


@routes.get("/info")
@described("The GPUs, and who or what holds each", query=InfoQuery, reply=Info)
async def info(request: web.Request) -> web.Response:
    """`fresh` reads the GPUs first. `placement` is the allocation strategy; gflow's field calls `topology`
    `sequential`.
    """
    service = request.app[SERVICE]
    if query(request, InfoQuery).fresh:
        await service.watcher.freshen()
    await service.backend.check(identity.caller(request).uid)
    queue, now = service.engine.queue, time.time()
    plan = service.engine.scheduler.explainer(now).plan
    capacity = plan.capacity
    return reply(
        Info(
            gpus=gpu_forms(queue, plan),
            missing_gpus=missing_gpus(queue),
            driver_version=queue.machine.driver_version,
            allowed_gpu_indices=queue.devices.allowed,
            gpu_allocation_strategy="random" if queue.policy.strategy == "random" else "sequential",
            executor=service.settings.executor.type,
            gpu_fault=queue.machine.fault,
            draining=queue.controls.draining,
            drain_notice=drain_notice(queue.controls, now, service.engine.lack_of_room()),
            memory_total_mb=queue.machine.memory_mb,
            memory_free_mb=max(0, capacity.free_mb),
            unified_memory=queue.machine.unified_memory,
            reserved_counts=[
                ReservedCount(r.id, r.user, r.count, wire.time_of(r.end))
                for r in capacity.inventory.reservations
                if r.count and r.start <= now
            ],
            placement=queue.policy.strategy,
            gpu_aliases=queue.policy.gpu_aliases,
            known_projects=queue.policy.known_projects,
            require_project=queue.policy.require_project,
            cpus_total=queue.machine.cpus,
            cpus_free=max(0, capacity.free_cpus),
            clusters=[_cluster_form(queue, cluster_queue) for cluster_queue in queue.cluster_queues.values()],
            enforcement=enforcement(
                service.settings, queue.machine, service.backend.cgroup_versions(), service.firewall.fault
            ),
        )
    )
