"""A job as a row, and back."""

from collections.abc import Iterable
from sys import intern
from typing import Any

import msgspec

from gflow.model.job import Dependency, Job, PastRun, Remote, Spec, Stop, Task, name_suffix
from gflow.model.measures import Measured
from gflow.model.results import Results
from gflow.model.states import State

_FIXED = "id, sweep, submitted_at, attempt, retried_from, redone_from, name, task_index, first_id, inherited_dir"
_CHANGING = (
    "spec, parameters, command, state, begin_at, dependencies_met, replaced_by, backend, run, preempted_runs,"
    " fills_for, gpu_ids, started_at, stop, finished_at, exit_code, signal, error,"
    " failed_dependency, cpu_ids, measured, remote, queued_at, passes, results, stopped_early,"
    " task_dependencies, gpus"
)
_INDEXED = "user, project, group_id, name_suffix"


def _marks(columns: str) -> str:
    return ", ".join("?" * (columns.count(",") + 1))


SELECT = f"SELECT {_FIXED}, {_CHANGING} FROM jobs"
SPEC_COLUMN = _FIXED.count(",") + 1
INSERT = f"INSERT INTO jobs ({_FIXED}, {_CHANGING}, {_INDEXED}) VALUES ({_marks(f'{_FIXED},{_CHANGING},{_INDEXED}')})"
UPDATE = f"UPDATE jobs SET ({_CHANGING}) = (coalesce(nullif(?, 0), spec){_marks(_CHANGING)[1:]}) WHERE id = ?"
SAME_SPEC = 0
AMONG = "IN (SELECT value FROM json_each(?))"
"""Takes a JSON list, so its length is not bound by SQLite's limit on parameters."""

decode_spec = msgspec.msgpack.Decoder(Spec).decode

_STATES = {state.value: state for state in State}
_PLAIN_TASK = Task()
decode_runs = msgspec.json.Decoder(tuple[PastRun, ...]).decode
decode_measured = msgspec.json.Decoder(Measured).decode
decode_results = msgspec.msgpack.Decoder(Results).decode
_decode_remote = msgspec.json.Decoder(Remote).decode
_decode_dependencies = msgspec.msgpack.Decoder(tuple[Dependency, ...]).decode
decode_parameters = msgspec.msgpack.Decoder(dict[str, bytes]).decode


def state_in(states: Iterable[State]) -> str:
    return f"state IN ({', '.join(repr(str(state)) for state in states)})"


def _changing(job: Job, spec_id: int) -> tuple[Any, ...]:
    return (
        spec_id,
        job.task.parameters and msgspec.msgpack.encode(job.task.parameters),
        job.task.command,
        str(job.state),
        job.begin_at,
        int(job.dependencies_met),
        job.replaced_by,
        job.backend,
        job.run,
        msgspec.json.encode(job.preempted_runs).decode() if job.preempted_runs else None,
        job.fills_for,
        None if job.gpu_ids is None else ",".join(map(str, job.gpu_ids)),
        job.started_at,
        job.stop and str(job.stop),
        job.finished_at,
        job.exit_code,
        job.signal,
        job.error,
        job.failed_dependency,
        job.cpu_ids and ",".join(map(str, job.cpu_ids)),
        job.measured and msgspec.json.encode(job.measured).decode(),
        job.remote and msgspec.json.encode(job.remote).decode(),
        job.queued_at,
        job.passes,
        job.results and msgspec.msgpack.encode(job.results),
        int(job.stopped_early),
        msgspec.msgpack.encode(job.task.dependencies) if job.task.dependencies else None,
        job.spec.gpus,
    )


def for_insert(job: Job, spec_id: int) -> tuple[Any, ...]:
    spec, task = job.spec, job.task
    fixed = (job.id, job.sweep, job.submitted_at, job.attempt, job.retried_from, job.redone_from, task.name, task.index)
    return (
        *fixed,
        job.first_id,
        job.inherited_dir,
        *_changing(job, spec_id),
        spec.user,
        spec.project,
        spec.group,
        name_suffix(task.name) or None,
    )


def for_update(job: Job, spec_id: int) -> tuple[Any, ...]:
    return (*_changing(job, spec_id), job.id)


def job_of(row: tuple[Any, ...], spec: Spec) -> Job:
    (job_id, sweep, submitted_at, attempt, retried_from, redone_from, name, index, first_id, inherited_dir, _,
     parameters, command, state, begin_at, dependencies_met, replaced_by, backend, run, preempted_runs, fills_for,
     gpu_ids, started_at, stop, finished_at, exit_code, signal, error, failed_dependency, cpu_ids, measured, remote,
     queued_at, passes, results, stopped_early, dependencies, _) = row  # fmt: skip
    task = _PLAIN_TASK
    if not (name is None and index is None and parameters is None and command is None and dependencies is None):
        own = _decode_dependencies(dependencies) if dependencies else ()
        task = Task(name, index, parameters and decode_parameters(parameters), command, own)
    return Job(
        id=job_id,
        spec=spec,
        task=task,
        sweep=sweep,
        submitted_at=submitted_at,
        state=_STATES[state],
        begin_at=begin_at,
        queued_at=queued_at,
        dependencies_met=bool(dependencies_met),
        attempt=attempt,
        retried_from=retried_from,
        redone_from=redone_from,
        first_id=first_id,
        inherited_dir=inherited_dir,
        replaced_by=replaced_by,
        results=results and decode_results(results),
        stopped_early=bool(stopped_early),
        backend=intern(backend),
        run=run,
        preempted_runs=decode_runs(preempted_runs) if preempted_runs else (),
        fills_for=fills_for,
        passes=passes,
        gpu_ids=None if gpu_ids is None else tuple(int(index) for index in gpu_ids.split(",") if index),
        cpu_ids=cpu_ids and tuple(map(int, cpu_ids.split(","))),
        measured=measured and decode_measured(measured),
        remote=remote and _decode_remote(remote),
        started_at=started_at,
        stop=stop and Stop(stop),
        finished_at=finished_at,
        exit_code=exit_code,
        signal=signal,
        error=error,
        failed_dependency=failed_dependency,
    )
