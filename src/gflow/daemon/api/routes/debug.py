"""gflow's routes for looking inside the daemon."""

import time
from collections import Counter

from aiohttp import web
from msgspec import Struct, structs

from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, encode, path_id, reply
from gflow.daemon.api.job_lists import send_jobs
from gflow.daemon.api.schemas.job_forms import JobForm, job_form
from gflow.daemon.server import identity
from gflow.daemon.stats import usage
from gflow.model.states import State
from gflow.scheduler.explain import availability
from gflow.store import search

routes = web.RouteTableDef()


class GpuSlot(Struct):
    uuid: str
    index: int
    available: bool


class DebugState(Struct):
    next_job_id: int
    total_memory_mb: int
    available_memory_mb: int
    gpu_slots: list[GpuSlot]
    allowed_gpu_indices: tuple[int, ...] | None
    jobs: list[JobForm]


class DebugJob(JobForm, kw_only=True):
    runtime_seconds: float | None
    time_remaining_seconds: float | None


class UserCounts(Struct):
    submitted: int
    running: int
    finished: int
    failed: int


class DebugMetrics(Struct):
    jobs_by_state: dict[State, int]
    jobs_by_user: dict[str, UserCounts]


@routes.get("/debug/state")
@described("Every job, with the machine's resources", reply=DebugState)
async def state(request: web.Request) -> web.StreamResponse:
    queue = request.app[SERVICE].engine.queue
    available = availability.availability(queue)
    without_jobs = DebugState(
        queue.next_id,
        queue.machine.memory_mb,
        availability.free_memory_mb(queue, time.time()),
        [GpuSlot(gpu.uuid, gpu.index, available[gpu.index]) for gpu in queue.machine.gpus],
        queue.controls.allowed_gpus,
        jobs=[],
    )
    before, _, after = encode(without_jobs).rpartition(b"[]")
    return await send_jobs(request, search.Query(below=queue.next_id), around=(before, after))


@routes.get("/debug/jobs/{id}")
@described("One job, with the time that its latest run has taken and has left", reply=DebugJob, empty_404=True)
async def job_with_times(request: web.Request) -> web.Response:
    engine, now = request.app[SERVICE].engine, time.time()
    job = engine.job(path_id(request))
    if job is None:
        return web.Response(status=404)
    runtime = None if job.started_at is None else max(0.0, (job.finished_at or now) - job.started_at)
    remaining = None if runtime is None or job.run_limit is None else max(0.0, job.run_limit - runtime)
    fields = structs.asdict(job_form(job, engine.scheduler.explainer(now), identity.caller(request)))
    return reply(DebugJob(**fields, runtime_seconds=runtime, time_remaining_seconds=remaining))


@routes.get("/debug/metrics")
@described("Numbers of jobs by state and by user", reply=DebugMetrics)
async def counts(request: web.Request) -> web.Response:
    by_state: Counter[State] = Counter()
    by_user = {}
    for user, own in (await usage.states_by_user(request.app[SERVICE].store)).items():
        by_state.update(own)
        by_user[user] = UserCounts(own.total(), own[State.RUNNING], own[State.FINISHED], own[State.FAILED])
    return reply(DebugMetrics(dict(by_state), by_user))
