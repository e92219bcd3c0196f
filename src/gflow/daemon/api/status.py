"""Routes that describe the daemon and its GPUs."""

import os
import time
from typing import Literal

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from gflow import __version__
from gflow.daemon import capacity, narrative
from gflow.daemon.api import identity, wire
from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, reply
from gflow.daemon.enforcement import Enforcement, enforcement
from gflow.daemon.engine import Engine
from gflow.model.rules import Strategy
from gflow.scheduler import site
from gflow.scheduler.books import Books
from gflow.scheduler.outbound import Outbound

routes = web.RouteTableDef()


class JobOnGpu(Struct):
    id: int
    run_name: str
    user: str
    shared: bool
    gpu_memory_limit_mb: int | None


class ReservationOnGpu(Struct):
    id: int
    user: str
    end_time: wire.Time


class GpuForm(Struct, kw_only=True):
    uuid: str
    index: int
    available: bool
    reason: str | UnsetType = UNSET

    model: str | None
    memory_total_mb: int | None
    memory_used_mb: int | None
    load_percent: int | None
    jobs: list[JobOnGpu]
    outside_pids: list[int]
    restricted: bool
    fault: str | None
    reservation: ReservationOnGpu | None
    held_for: int | None
    warnings: list[str]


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


class Info(Struct, kw_only=True):
    gpus: list[GpuForm]
    allowed_gpu_indices: tuple[int, ...] | None
    gpu_allocation_strategy: Literal["sequential", "random"]
    """All that gflow's clients can read. `placement` has the strategy's true name."""
    executor: str

    gpu_fault: str | None
    draining: bool
    memory_total_mb: int
    memory_free_mb: int
    unified_memory: bool
    reserved_counts: list[ReservedCount]
    placement: Strategy
    cpus_total: int
    cpus_free: int
    clusters: list[ClusterForm]
    enforcement: Enforcement
    known_projects: tuple[str, ...]
    require_project: bool


class Status(Struct, kw_only=True):
    version: str
    pid: int
    uptime_secs: int
    executor: str
    gpu_total: int
    gpu_available: int

    draining: bool
    gpu_fault: str | None
    incarnation: str
    store_fault: str | None
    state_dir: str
    uid: int


class Health(Struct):
    status: Literal["ok", "read_only"]
    pid: int
    detail: str | UnsetType = UNSET


def _gpu_forms(engine: Engine) -> list[GpuForm]:
    books, now = engine.books, time.time()
    on_gpu, allowed = site.occupants(books), books.controls.allowed_gpus
    plan = engine.scheduler.explainer(now).plan
    held = dict.fromkeys(plan.hold.gpus, plan.hold.job.id) if plan.hold else {}
    held |= {index: job_id for job_id, gpus in plan.claims.items() for index in gpus}
    reserved = {
        index: ReservationOnGpu(r.id, r.user, wire.time_of(r.end))
        for r in plan.room.site.reservations
        if r.start <= now
        for index in r.indices
    }
    forms, available = [], capacity.availability(books)
    for gpu in books.machine.gpus:
        tenants = on_gpu.get(gpu.index, [])
        outside = sorted(process.pid for process in site.outsiders(books, gpu, bool(tenants)))
        ignored = sorted(pid for index, pid in books.ignored if index == gpu.index)
        reason: str | Literal[UnsetType.UNSET] = UNSET
        if gpu.fault:
            reason = "nvml_query_failed"
        elif outside and not tenants:
            reason = f"unmanaged(pid={','.join(map(str, outside))})"
        elif ignored:
            reason = f"manual_ignore(gpu={gpu.index},pid={','.join(map(str, ignored))})"
        forms.append(
            GpuForm(
                uuid=gpu.uuid,
                index=gpu.index,
                available=available[gpu.index],
                reason=reason,
                model=gpu.model,
                memory_total_mb=gpu.memory_mb,
                memory_used_mb=gpu.used_mb,
                load_percent=gpu.load,
                jobs=[
                    JobOnGpu(t.job.id, t.job.name, t.shape.user, t.shape.shared, t.job.spec.gpu_memory_mb)
                    for t in tenants
                ],
                outside_pids=outside,
                restricted=allowed is not None and gpu.index not in allowed,
                fault=gpu.fault,
                reservation=reserved.get(gpu.index),
                held_for=held.get(gpu.index),
                warnings=[f"Job {job_id} uses it, and was not given it." for job_id in site.trespassers(books, gpu)]
                + [f"Job {t.job.id}: {warning}" for t in tenants for warning in narrative.warnings(t.job)],
            )
        )
    return forms


def _cluster_form(books: Books, outbound: Outbound) -> ClusterForm:
    running = sum(books.sent[job_id].started_at is not None for job_id in outbound.sent)
    return ClusterForm(outbound.cluster.name, not outbound.fault, outbound.fault, len(outbound.sent) - running, running)


@routes.get("/")
@described("A greeting", reply=str, media="text/plain")
async def greet(request: web.Request) -> web.Response:
    return web.Response(text="Hello, World!")


@routes.get("/health")
@described("Whether the daemon can store changes; 503 with the same shape if not", reply=Health)
async def health(request: web.Request) -> web.Response:
    fault = request.app[SERVICE].engine.store_fault
    if fault is not None:
        return reply(Health("read_only", os.getpid(), fault), 503)
    return reply(Health("ok", os.getpid()))


@routes.get("/status")
@described("The daemon's version and condition", reply=Status)
async def status(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    gpus = capacity.availability(service.engine.books)
    return reply(
        Status(
            version=f"{__version__} (pygflow)",
            pid=os.getpid(),
            uptime_secs=int(time.monotonic() - service.started_at),
            executor=service.settings.executor.type,
            gpu_total=len(gpus),
            gpu_available=sum(gpus.values()),
            draining=service.engine.books.controls.draining,
            gpu_fault=service.engine.books.machine.fault,
            incarnation=service.incarnation,
            store_fault=service.engine.store_fault,
            uid=os.geteuid(),
            state_dir=service.state.root.encode(errors="replace").decode(),
        )
    )


@routes.get("/info")
@described("The GPUs, and who or what holds each", reply=Info)
async def info(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    if service.settings.clusters:
        await service.clusters.check(identity.caller(request).uid)
    books, now = service.engine.books, time.time()
    room = service.engine.scheduler.explainer(now).plan.room
    return reply(
        Info(
            gpus=_gpu_forms(service.engine),
            allowed_gpu_indices=books.controls.allowed_gpus,
            gpu_allocation_strategy="random" if books.policy.strategy == "random" else "sequential",
            executor=service.settings.executor.type,
            gpu_fault=books.machine.fault,
            draining=books.controls.draining,
            memory_total_mb=books.machine.memory_mb,
            memory_free_mb=max(0, room.free_mb),
            unified_memory=books.machine.unified_memory,
            reserved_counts=[
                ReservedCount(r.id, r.user, r.count, wire.time_of(r.end))
                for r in room.site.reservations
                if r.count and r.start <= now
            ],
            placement=books.policy.strategy,
            known_projects=books.policy.known_projects,
            require_project=books.policy.require_project,
            cpus_total=books.machine.cpus,
            cpus_free=max(0, room.free_cpus),
            clusters=[_cluster_form(books, outbound) for outbound in books.outbound.values()],
            enforcement=enforcement(service.settings, books.machine, service.local.cgroup_versions),
        )
    )
