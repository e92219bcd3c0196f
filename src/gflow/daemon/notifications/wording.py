"""A notice in words, for mail and chat. Users' text never begins a line, so it cannot pass for ours."""

import re
from collections.abc import Iterator

from gflow.daemon.notifications.notices import JobPart, Notice, SweepPart, clipped
from gflow.model.states import State
from gflow.model.text.encoding import printable
from gflow.model.text.references import format_ids

_TITLES = {
    "job_timeout": "Job timed out",
    "gpu_warning": "GPU warning",
    "gpu_available": "GPU available",
    "gpu_problem": "GPU problem",
    "test": "Test notification",
}
_NAME_CHARS = 80

_Lines = Iterator[tuple[str, object]]


def one_line(text: str) -> str:
    return " ".join(printable(text).split())  # which also takes Unicode's line separators


def for_chat(text: str) -> str:
    """So that a job's name cannot call on `@everyone` or `<!channel>`, or dress up a link."""
    return re.sub(r"(@|<(?=[!#@]|\w+:)|\](?=\())", "\\1\u200b", text)


def _counts(sweep: SweepPart) -> str:
    words = {state: "timed out" if state is State.TIMEOUT else state.lower() for state in State}
    return ", ".join(f"{sweep.counts[state]:,} {words[state]}" for state in State if state in sweep.counts)


def subject(notice: Notice) -> str:
    title = _TITLES.get(notice.event) or notice.event.replace("_", " ").capitalize()
    job = notice.job
    name = job and f"({clipped(one_line(job.name), _NAME_CHARS)})"
    if notice.sweep:
        return f"{title}: sweep #{notice.sweep.id} {name}: {_counts(notice.sweep)}"
    if notice.jobs:
        return f"{notice.jobs.count:,} jobs {title.removeprefix('Job ')}: from job #{notice.jobs.first_id} {name}"
    if job:
        return f"{title}: job #{job.id} {name}"
    if notice.reservation:
        return f"{title}: reservation #{notice.reservation.id}"
    return f"{title}: " + (f"GPU {notice.gpu.index}" if notice.gpu else one_line(notice.scheduler.host))


def _parameters(job: JobPart) -> str | None:
    return (job.parameters and " ".join(f"{name}={value}" for name, value in job.parameters.items())) or None


def _of_job(job: JobPart) -> _Lines:
    yield from {
        "Job ID": job.id,
        "Name": job.run_name,
        "Command": job.name,
        "Parameters": _parameters(job),
        "User": job.user,
        "Project": job.project,
        "State": job.state,
        "Result": job.detail,
        "Cause": job.cause,
        "Metrics": job.metrics,
        "Exit code": job.exit_code,
        "Signal": job.signal,
        "Reason": job.reason,
        "Attempt": job.attempt if job.attempt > 1 else None,
        "Tried again as": job.replaced_by and f"job {job.replaced_by}",
        "GPUs": format_ids(job.gpus) if job.gpus else None,
        "Runtime": job.runtime,
        "Submitted": job.submitted_at,
        "Started": job.started_at,
        "Finished": job.finished_at,
    }.items()


def _of_sweep(sweep: SweepPart, first: JobPart) -> _Lines:
    yield from {
        "Sweep": sweep.id,
        "Command": first.name,
        "User": first.user,
        "Project": first.project,
        "Jobs": f"{sum(sweep.counts.values()):,} ({_counts(sweep)})",
        "Preempted on the way": sweep.preempted or None,
        "Submitted": sweep.submitted_at,
        "Finished": sweep.finished_at,
    }.items()
    if sweep.verdict:
        label, _, text = sweep.verdict[0].partition(": ")
        yield label, text
        yield "Note", " ".join(sweep.verdict[1:]) or None
    for job in sweep.failures:
        result = f"{job.detail}: {job.cause}" if job.cause else f"{job.detail}"
        yield f"Job {job.id}", result + (f" ({parameters})" if (parameters := _parameters(job)) else "")
    failed = sweep.counts.get(State.FAILED, 0) + sweep.counts.get(State.TIMEOUT, 0)
    yield "More that failed", failed - len(sweep.failures) or None
    yield "To run the failures again", f"gjob redo --failed sweep:{sweep.id}" if failed else None


def _lines(notice: Notice) -> _Lines:
    if notice.warning:
        yield "Warning", notice.warning.text
    if notice.event == "sweep_held" and notice.sweep:
        yield "Held", f"the rest, as none has succeeded (--fail-fast); gjob release sweep:{notice.sweep.id} goes on"
    if notice.jobs:
        ids = notice.jobs.ids or f"from {notice.jobs.first_id} to {notice.jobs.last_id}"
        yield "Jobs", f"{notice.jobs.count:,} ({ids}), of which this is the first"
    if notice.job:
        yield from _of_sweep(notice.sweep, notice.job) if notice.sweep else _of_job(notice.job)
    if reservation := notice.reservation:
        indices = reservation.gpu_indices
        yield from {
            "Reservation ID": reservation.id,
            "User": reservation.user,
            "GPUs": format_ids(indices) if indices else f"any {reservation.gpu_count}",
            "Start": reservation.start_time,
            "End": reservation.end_time,
            "Status": reservation.status,
        }.items()
    if notice.gpu:
        yield "GPU", notice.gpu.index
    origin = notice.scheduler
    yield from {"Event": notice.event, "Time": notice.timestamp, "Host": origin.host, "Version": origin.version}.items()


def body(notice: Notice) -> str:
    return "".join(f"{label}: {one_line(str(value))}\n" for label, value in _lines(notice) if value is not None)
