"""The Job object of replies: gflow's fields, then ours."""

from msgspec import UNSET, Struct, UnsetType

from gflow.daemon.api.schemas import plain_options, result_forms, wire
from gflow.daemon.api.schemas.result_forms import CauseForm, CodeForm, FigureForm
from gflow.machine import accounts
from gflow.model.access import Actor
from gflow.model.job import Job, Snapshot, Stop
from gflow.model.measures import Measured
from gflow.model.states import WAITING, State
from gflow.model.text.encoding import readable, to_bytes
from gflow.results import causes
from gflow.scheduler.explain import sentences
from gflow.scheduler.explain.reasons import Explainer
from gflow.scheduler.handlers import rights

# Stock clients fail on a reason that they do not know, so each rule takes the nearest of theirs.
_REASONS = {
    "begin_time": "WaitingForStartTime",
    "dependency": "WaitingForDependency",
    "memory": "WaitingForMemory",
    "cpus": "WaitingForResources",
    "cluster": "WaitingForResources",
    "group": "WaitingForResources",
    "cpu_slot": "WaitingForResources",
    "disk": "WaitingForResources",
    "drain": "WaitingForResources",
    "quota": "WaitingForQuota",
    "budget": "WaitingForQuota",
    "held": None,
    "starting": None,
}

Reason = str | dict[str, int | str] | None


class SnapshotForm(Struct):
    path: str
    source: str
    commit: str | None
    dirty: bool


class UsageForm(Struct, gc=False):
    cpu_secs: float | None
    peak_memory_mb: int | None
    gpu_load_percent: float | None
    peak_gpu_memory_mb: int | None


class RemoteForm(Struct, gc=False):
    cluster: str
    id: str | None
    reason: str | None


@plain_options.in_reply
class JobForm(Struct, kw_only=True, gc=False):
    """A job. Fields that a request also has are described in JobRequest.

    - `reason` is gflow's: `WaitingFor` and `Dependency`, `StartTime`, `Gpu`, `Memory`, `Resources` or `Quota`;
      `CancelledByUser`; {"DependencyFailed": ID}; or {"SystemError": TEXT}. `waiting_for` names the exact rule, and
      `detail` is a sentence on the wait or the end.
    - `stopping` says why a job that is still Running has been told to stop.
    - `name` is the name as submitted, `owner` the account, and `submitted_by` the name that quotas count.
    - `sweep` is the first id of its submission, `first_job_id` the first attempt of its task, and `replaced_by` the
      retry or redo that took its place.
    - `preemptions` counts how often it gave way, and `restarts` also how often it was requeued. `earlier_runs_secs` is
      how long a resumable job ran before its latest run.
    - `job_dir` is for its checkpoints and results. It exists only if the job uses it.
    - `queued_at` is when it began to wait for resources.
    - `metrics` gives "nan", "inf" and "-inf" as text. They, and a `cause` from the log, need the right to read the log.
    - `notifications` is only for its owner and administrators.
    - `code` is the git commit at its start, and `program` what its command resolved to.
    - `port` is that of a service, while it is ready. `remote` is set once it is sent to a cluster.
    - `interactive` marks a job of grun, and `allocation` one of galloc.
    """

    id: int
    script: str | None
    command: str | None
    conda_env: str | None
    run_dir: str
    depends_on: int | None
    depends_on_ids: list[int]
    dependency_mode: wire.DependencyMode | None
    auto_cancel_on_dependency_failure: bool
    task_id: int | None
    gpu_sharing_mode: wire.SharingMode
    time_limit: wire.Duration | None
    submitted_by: str
    redone_from: int | None
    retried_from: int | None
    parameters: dict[str, str]
    group_id: str | None
    run_name: str
    project: str | None
    state: State
    gpu_ids: tuple[int, ...] | None
    submitted_at: wire.Time
    started_at: wire.Time | None
    finished_at: wire.Time | None
    reason: Reason
    alive: bool | UnsetType = UNSET
    notifications: wire.Notifications | UnsetType = UNSET
    scheduled_at: wire.Time | None

    exit_code: int | None
    signal: int | None
    estimated_start: wire.Time | None
    waiting_for: str | None
    detail: str | None
    stopping: Stop | None
    name: str | None
    sweep: int
    attempt: int
    replaced_by: int | None
    dependencies: list[str]
    arguments: list[str]
    output: str | None
    warning_signal: wire.Signal | None
    retry_on: list[str]
    preemptions: int
    snapshot: SnapshotForm | None
    interactive: bool
    allocation: bool
    port: int | None
    """Of a service, while it is ready."""
    owner: str
    cpu_ids: tuple[int, ...] | None
    usage: UsageForm | None
    warnings: list[str]
    restarts: int
    queued_at: wire.Time | None
    earlier_runs_secs: float
    error_output: str | None
    cluster: str | None
    remote: RemoteForm | None
    first_job_id: int
    job_dir: str
    stopped_early: bool
    metrics: dict[str, FigureForm]
    cause: CauseForm | None
    code: CodeForm | None
    program: str | None
    slurm: wire.Slurm | UnsetType = UNSET


class BriefForm(Struct, gc=False):
    """What a listing needs, at a tenth of the cost."""

    id: int
    run_name: str
    state: State
    gpus: int
    priority: int
    submitted_by: str
    gpu_ids: tuple[int, ...] | None
    started_at: wire.Time | None
    finished_at: wire.Time | None
    reason: Reason
    alive: bool | UnsetType = UNSET
    warnings: list[str] | UnsetType = UNSET
    remote: RemoteForm | UnsetType = UNSET
    sweep: int | UnsetType = UNSET
    title: str | UnsetType = UNSET
    """Of a job without a name."""


def _text(data: bytes | None) -> str | None:
    return None if data is None else readable(data)


def _time(seconds: float | None) -> wire.Time | None:
    return None if seconds is None else wire.time_of(seconds)


def _snapshot(snapshot: Snapshot | None) -> SnapshotForm | None:
    if snapshot is None:
        return None
    return SnapshotForm(readable(snapshot.path), readable(snapshot.source), snapshot.commit, snapshot.dirty)


def _usage(measured: Measured) -> UsageForm:
    load = measured.gpu_load_percent
    return UsageForm(measured.cpu_secs, measured.peak_memory_mb, load and round(load, 1), measured.peak_gpu_memory_mb)


def ended_reason(job: Job) -> Reason:
    if job.failed_dependency is not None:
        return {"DependencyFailed": job.failed_dependency}
    if job.state is State.CANCELLED:
        return "CancelledByUser"
    return None if job.error is None else {"SystemError": job.error}


def _waiting_reason(job: Job, rule: str) -> Reason:
    return _REASONS.get(rule, "WaitingForGpu" if job.spec.gpus else "WaitingForMemory")


def _remote(job: Job) -> RemoteForm | None:
    return None if job.remote is None else RemoteForm(job.remote.cluster, job.remote.id, job.remote.reason)


def titled_form(job: Job, explainer: Explainer, by: Actor) -> BriefForm:
    """For people to read."""
    form = brief_form(job, explainer, by)
    form.sweep, form.title = job.sweep, UNSET if job.task.name else result_forms.title_of(job)
    return form


def brief_form(job: Job, explainer: Explainer, by: Actor) -> BriefForm:
    spec = job.spec
    form = BriefForm(job.id, job.name, job.state, spec.gpus, spec.priority, spec.user, job.gpu_ids, None, None, None)
    if job.state in WAITING:
        form.reason = _waiting_reason(job, explainer.wait(job).rule)
    else:
        form.started_at, form.finished_at = _time(job.started_at), _time(job.finished_at)
        if job.state is State.RUNNING:
            form.alive, form.warnings = True, sentences.warnings(job)
        else:
            form.reason = ended_reason(job)
    if job.remote is not None:
        form.remote = _remote(job) or UNSET
    return form


def _standing(job: Job, explainer: Explainer | None) -> tuple[Reason, str | None, str | None]:
    """gflow's reason, the rule that the job waits for, and the detail."""
    if explainer is None:
        return None, None, None
    if job.state in WAITING:
        wait = explainer.wait(job)
        return _waiting_reason(job, wait.rule), wait.rule, wait.cause
    if job.state is State.RUNNING:
        return None, None, sentences.stopping(job)
    return ended_reason(job), None, causes.ending_of(job)


def job_form(job: Job, explainer: Explainer | None, by: Actor) -> JobForm:
    """A job from a dry run is not in the queue, so it has no explainer."""
    spec, task, dependencies = job.spec, job.task, job.dependencies
    reason, waiting_for, detail = _standing(job, explainer)
    ids = list(dict.fromkeys(dependency.job for dependency in dependencies if not dependency.sweep))
    warning, may_read_log = spec.warning, rights.may_read_log(job, by)
    shows_addresses = spec.notify_emails and rights.may_manage(job, by)
    has_metrics = may_read_log and bool(spec.metrics or spec.stop_if or job.results)
    return JobForm(
        **plain_options.from_spec(spec),
        id=job.id,
        # A job from sbatch has its script's path, or what --wrap gave, as its command.
        script=_text(spec.script) or ("<stdin>" if spec.script_text and not (spec.slurm and job.command) else None),
        command=_text(job.command),
        conda_env=spec.conda_env,
        run_dir=readable(spec.directory),
        depends_on=ids[0] if len(ids) == 1 else None,
        depends_on_ids=ids,
        dependency_mode="Any" if spec.any_dependency else "All" if dependencies else None,
        auto_cancel_on_dependency_failure=spec.auto_cancel,
        task_id=task.index,
        gpu_sharing_mode="Shared" if spec.shared else "Exclusive",
        time_limit=None if spec.time_limit is None else wire.duration_of(spec.time_limit),
        submitted_by=spec.user,
        redone_from=job.redone_from,
        retried_from=job.retried_from,
        parameters={name: readable(value) for name, value in task.parameters.items()} if task.parameters else {},
        group_id=spec.group,
        run_name=job.name,
        project=spec.project,
        state=job.state,
        gpu_ids=job.gpu_ids,
        submitted_at=wire.time_of(job.submitted_at),
        started_at=_time(job.started_at),
        finished_at=_time(job.finished_at),
        reason=reason,
        alive=True if job.state is State.RUNNING else UNSET,
        notifications=wire.Notifications(spec.notify_emails, spec.notify_events) if shows_addresses else UNSET,
        scheduled_at=_time(job.begin_at),
        exit_code=job.exit_code,
        signal=job.signal,
        estimated_start=None if explainer is None else _time(explainer.estimated_start(job)),
        waiting_for=waiting_for,
        detail=detail,
        stopping=job.stop,
        name=_text(task.name),
        sweep=job.sweep,
        attempt=job.attempt,
        replaced_by=job.replaced_by,
        dependencies=list(map(str, dependencies)),
        arguments=list(map(readable, spec.arguments)),
        output=_text(spec.output),
        warning_signal=wire.Signal(warning.signal, warning.lead_secs, warning.main_only) if warning else None,
        retry_on=["failure"] * spec.retry_failure + ["timeout"] * spec.retry_timeout,
        preemptions=job.preemptions,
        snapshot=_snapshot(spec.snapshot),
        allocation=spec.allocation,
        port=job.port,
        interactive=spec.terminal is not None,
        owner=accounts.name_of(spec.uid),
        cpu_ids=job.cpu_ids,
        usage=None if job.measured is None else _usage(job.measured),
        warnings=sentences.warnings(job) + (result_forms.metric_warnings(job) if has_metrics else []),
        restarts=job.restarts,
        queued_at=_time(job.queued_at),
        earlier_runs_secs=job.earlier_secs,
        error_output=_text(spec.error_output),
        cluster=spec.cluster,
        remote=_remote(job),
        first_job_id=job.first_job_id,
        job_dir=readable(to_bytes(job.job_dir)),
        stopped_early=job.stopped_early,
        metrics=result_forms.figure_forms(job) if has_metrics else {},
        cause=result_forms.cause_form(job, may_read_log),
        code=result_forms.code_form(job),
        program=job.results.program if job.results else None,
        slurm=UNSET
        if spec.slurm is None
        else wire.Slurm(spec.slurm.requeue, dict(spec.slurm.labels), dict(spec.takes_all)),
    )
