"""Routes for administrators: the allowed GPUs, ignored processes, draining, reloading, group limits and quotas."""

from uuid import UUID

from aiohttp import web
from msgspec import Struct, structs

from gflow.daemon.api.exchange import SERVICE, body, query, reply
from gflow.daemon.api.status import gpu_forms
from gflow.daemon.api.wire import U32
from gflow.model.errors import Invalid
from gflow.model.quotas import Limits, Scope
from gflow.scheduler import events

routes = web.RouteTableDef()


class AllowedGpus(Struct):
    allowed_indices: tuple[U32, ...] | None = None


class GpuProcess(Struct):
    gpu_index: U32
    pid: U32


class GroupLimit(Struct):
    max_concurrent: U32


class Overrides(Struct):
    gpus: str | None = None
    gpu_allocation_strategy: str | None = None
    gpu_poll_interval_secs: str | None = None


class QuotaSubject(Struct):
    scope: Scope
    name: str | None = None

    @property
    def key(self) -> tuple[Scope, str]:
        return self.scope, (self.name or "").strip() if self.scope in (Scope.USER, Scope.PROJECT) else ""


class Quota(QuotaSubject, kw_only=True):
    limits: Limits


@routes.post("/gpus")
async def allow_gpus(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    indices = (await body(request, AllowedGpus)).allowed_indices
    await service.watcher.freshen()
    await service.engine.apply(events.AllowGpus(indices))
    return reply({"allowed_gpu_indices": service.engine.books.controls.allowed_gpus})


@routes.get("/gpu-processes")
async def ignored_processes(request: web.Request) -> web.Response:
    return reply([GpuProcess(*entry) for entry in sorted(request.app[SERVICE].engine.books.ignored)])


@routes.post("/gpu-processes/{verb:ignore|unignore}")
async def ignore_process(request: web.Request) -> web.Response:
    service, process = request.app[SERVICE], await body(request, GpuProcess)
    index, ignore = process.gpu_index, request.match_info["verb"] == "ignore"
    await service.watcher.recheck([index])
    was_ignored = (index, process.pid) in service.engine.books.ignored
    await service.engine.apply(events.IgnoreProcess(index, process.pid, ignore))
    available = any(gpu.available for gpu in gpu_forms(service.engine) if gpu.index == index)
    change = {"inserted": not was_ignored} if ignore else {"removed": True}
    return reply({"gpu_index": index, "pid": process.pid, **change, "available": available})


@routes.post("/{verb:drain|resume}")
async def drain(request: web.Request) -> web.Response:
    service, draining = request.app[SERVICE], request.match_info["verb"] == "drain"
    await service.watcher.freshen()
    await service.engine.apply(events.Drain(draining))
    return reply({"draining": draining, "running_jobs": len(service.engine.books.tenants)})


@routes.post("/reload")
async def reload(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    warnings = service.reload(structs.asdict(await body(request, Overrides)))
    return reply({"incarnation": service.incarnation, "warnings": warnings})


@routes.post("/groups/{uuid}/max-concurrency")
async def set_group_limit(request: web.Request) -> web.Response:
    try:
        group = str(UUID(request.match_info["uuid"]))
    except ValueError:
        raise Invalid(f"Invalid UUID format: '{request.match_info['uuid']}'") from None
    limit = (await body(request, GroupLimit)).max_concurrent
    outcome = await request.app[SERVICE].engine.apply(events.SetGroupLimit(group, limit))
    return reply({"group_id": group, "max_concurrent": limit, "updated_jobs": len(outcome.done)})


def _numbers(limits: Limits) -> dict[str, int]:
    """Stock clients read only numbers, and take a missing key for no limit."""
    values = ((name, getattr(limits, name)) for name in limits.__struct_fields__)
    return {name: value for name, value in values if isinstance(value, int)}


@routes.get("/quotas")
async def list_quotas(request: web.Request) -> web.Response:
    books = request.app[SERVICE].engine.books
    ledger = books.ledger
    entries = [
        {
            "scope": subject[0],
            "name": subject[1],
            "limits": _numbers(ledger.limits(*subject)),
            "running_jobs": ledger.running_jobs.get(subject, 0),
            "running_gpus": ledger.running_gpus.get(subject, 0),
            "queued_jobs": ledger.waiting.get(subject, 0),
        }
        for subject in ledger.listed()
    ]
    return reply({"quotas": entries, "overrides": books.controls.quotas})


@routes.put("/quotas")
async def set_quota(request: web.Request) -> web.Response:
    engine, quota = request.app[SERVICE].engine, await body(request, Quota)
    await engine.apply(events.SetQuota(*quota.key, quota.limits))
    return reply({"scope": quota.scope, "name": quota.name, "overrides": engine.books.controls.quotas})


@routes.delete("/quotas")
async def remove_quota(request: web.Request) -> web.Response:
    engine, subject = request.app[SERVICE].engine, query(request, QuotaSubject)
    await engine.apply(events.RemoveQuota(*subject.key))
    return reply(
        {"scope": subject.scope, "name": subject.name, "removed": True, "overrides": engine.books.controls.quotas}
    )
