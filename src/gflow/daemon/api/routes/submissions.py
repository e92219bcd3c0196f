"""Routes that make jobs."""

import os
import uuid

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType, structs

from gflow.daemon.api.applying import apply, earlier_outcome
from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, body, reply
from gflow.daemon.api.schemas import wire
from gflow.daemon.api.schemas.request_forms import (
    Blobs,
    JobRequest,
    Patch,
    SubmissionRequest,
    TaskRequest,
    changes_of,
    request_of,
    tasks_of,
)
from gflow.daemon.api.scripts import read_script
from gflow.daemon.jobs import selection
from gflow.daemon.server import identity
from gflow.daemon.service import Service
from gflow.machine import run_as
from gflow.model.errors import Conflict, Invalid, TooLarge
from gflow.model.limits import MAX_JOBS_PER_BATCH, MAX_SUBMISSION_BYTES, check_job_count
from gflow.model.states import ENDED, State
from gflow.scheduler.events import JobBatch, Outcome, Redo, Submit

routes = web.RouteTableDef()


class RedoRequest(Struct):
    ids: str
    user: wire.Name = "unknown"
    failed_only: bool = False
    cascade: bool = False
    changes: Patch = Patch()


class NewJob(Struct, gc=False):
    id: int
    run_name: str


class NewJobWithWarnings(NewJob):
    warnings: list[str] | UnsetType = UNSET


class Submitted(Struct):
    jobs: list[NewJob]
    group_id: uuid.UUID | None
    warnings: list[str]


class RedoneJob(NewJob):
    redone_from: int | None
    cascaded: bool


class Redone(Struct):
    jobs: list[RedoneJob]
    warnings: list[str]


async def _with_script_texts(requests: list[JobBatch], owner: int, blobs: Blobs) -> list[JobBatch]:
    """A script runs as it was when submitted, also for a client that sends only its path."""
    digests = {}
    for path in {r.spec.script for r in requests if r.spec.script is not None and r.spec.script_text is None}:
        if (text := await read_script(path, owner)) is not None:
            digests[path] = blobs.keep(text)
    return [
        structs.replace(request, spec=structs.replace(request.spec, script_text=digests[request.spec.script]))
        if request.spec.script in digests and request.spec.script_text is None
        else request
        for request in requests
    ]


async def _submit(request: web.Request, jobs: list[tuple[JobRequest, list[TaskRequest]]]) -> Outcome:
    service, by, blobs = request.app[SERVICE], identity.caller(request), Blobs()
    for job, _ in jobs:
        job.submitted_by = identity.counted_name(request, job.submitted_by)
        if job.terminal is not None and by.uid != os.geteuid() and not run_as.is_another(by.uid):
            raise Invalid("This daemon runs jobs as its own account, which cannot have your terminal; use gbatch")
    check_job_count(sum(len(tasks) for _, tasks in jobs))
    requests = [request_of(job, tasks_of(tasks, job), by.uid, service, blobs) for job, tasks in jobs]
    requests = await _with_script_texts(requests, by.uid, blobs)
    if any(job.gpus for job, _ in jobs):
        await service.watcher.freshen()
    outcome = await apply(request, Submit(requests, by), blobs)
    outcome.warnings += service.notifier.warnings(each.spec for each in requests) + service.logout_risk.warnings()
    return outcome


def _named(outcome: Outcome) -> list[NewJob]:
    return [NewJob(job.id, job.name) for job in outcome.done]


@routes.post("/jobs")
@described("Submit one job", body=JobRequest, reply=NewJobWithWarnings, status=201, checks_rights=True)
async def submit_one(request: web.Request) -> web.Response:
    job = await body(request, JobRequest)
    outcome = await _submit(request, [(job, [job])])
    return reply(NewJobWithWarnings(outcome.done[0].id, outcome.done[0].name, outcome.warnings or UNSET), 201)


@routes.post("/jobs/batch")
@described(
    "Submit several jobs, all or none", body=list[JobRequest], reply=list[NewJob], status=201, checks_rights=True
)
async def submit_batch(request: web.Request) -> web.Response:
    jobs = await body(request, list[JobRequest])
    if len(jobs) > MAX_JOBS_PER_BATCH:
        raise TooLarge(f"Batch size exceeds maximum of {MAX_JOBS_PER_BATCH} jobs")
    return reply(_named(await _submit(request, [(job, [job]) for job in jobs])), 201)


@routes.post("/submissions")
@described(
    "Submit tasks that share one request, all or none",
    body=SubmissionRequest,
    reply=Submitted,
    status=201,
    checks_rights=True,
)
async def submit_tasks(request: web.Request) -> web.Response:
    submission = await body(request, SubmissionRequest, MAX_SUBMISSION_BYTES)
    job = submission.job
    if submission.tasks is not None and job.max_concurrent is not None and job.group_id is None:
        job.group_id = uuid.uuid4()
    outcome = await _submit(request, [(job, [job] if submission.tasks is None else submission.tasks)])
    group = outcome.done[0].spec.group if outcome.done else None
    return reply(Submitted(_named(outcome), None if group is None else uuid.UUID(group), outcome.warnings), 201)


def _to_redo(service: Service, redo: RedoRequest) -> list[int]:
    states = [state for state in ENDED if state is not State.FINISHED] if redo.failed_only else tuple(State)
    ids = selection.select(service.store, redo.ids, redo.user, states)
    if redo.failed_only:
        ids = [i for i in ids if (job := service.engine.job(i)) is None or job.state in states]
        if not ids:
            raise Conflict(f"No job of {redo.ids} has failed, so there is nothing to redo")
    return ids


@routes.post("/jobs/redo")
@described("Submit jobs again", body=RedoRequest, reply=Redone, status=201, checks_rights=True)
async def redo_jobs(request: web.Request) -> web.Response:
    redo = await body(request, RedoRequest)
    outcome = earlier_outcome(request) or await _redo(request, redo)
    named = len(outcome.done) - outcome.cascaded
    jobs = [RedoneJob(job.id, job.name, job.redone_from, at >= named) for at, job in enumerate(outcome.done)]
    return reply(Redone(jobs, outcome.warnings), 201)


async def _redo(request: web.Request, redo: RedoRequest) -> Outcome:
    service, by = request.app[SERVICE], identity.caller(request)
    redo.user = identity.counted_name(request, redo.user)
    redo.ids = selection.pinned(service.store, redo.ids, redo.user)
    changes = changes_of(redo.changes, service.resolver(redo.user))
    blobs, scripts = Blobs(), {}
    sources = service.engine.scheduler.to_redo(_to_redo(service, redo), redo.cascade, by)
    for owner, path in {(job.spec.uid, job.spec.script) for job in sources if job.spec.script is not None}:
        if (text := await read_script(path, owner)) is not None:
            scripts[owner, path] = blobs.keep(text)
    await service.watcher.freshen()
    return await apply(
        request, lambda: Redo(_to_redo(service, redo), by, redo.user, changes, redo.cascade, scripts), blobs
    )
