"""What an import found, in a few lines."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gflow.compat.inherited.traces import Trace, result_of
from gflow.compat.state_files.conversion import Converted
from gflow.compat.state_files.files import Found
from gflow.compat.state_files.ownership import HoldReason
from gflow.model.job import Job
from gflow.model.quotas import NO_LIMITS
from gflow.model.states import State
from gflow.model.text.references import format_ids
from gflow.model.text.units import plural

_RANGES_SHOWN = 30
_HOLDS = {
    HoldReason.AS_ROOT: "they would run as root; look at each with gjob show, then start it with gjob release",
    HoldReason.OTHER_ACCOUNT: "gflow did not check who submitted them; each owner can start theirs with gjob release",
    HoldReason.UNRUNNABLE: "they have no command, or text that no program can be given; mend each with gjob update",
}


def _ids(ids: Sequence[int]) -> str:
    ranges = format_ids(ids).split(",")
    return ",".join(ranges[:_RANGES_SHOWN]) + (f",... ({len(ids):,} in all)" if len(ranges) > _RANGES_SHOWN else "")


def _standing(job: Job, trace: Trace) -> str:
    if trace.leader is None:
        return "Ended since, with a result" if result_of(job, trace) else "Gone with no result, so they fail"
    return "Still under gflow's runners" if trace.session is None else "Still in their tmux sessions"


def lines(found: Found, converted: Converted, traces: Mapping[int, Trace], gpus_configured: bool) -> Iterator[str]:
    controls, quotas = converted.controls, converted.controls.quotas
    yield f"File: {found.path} ({found.state.form})"
    yield from found.notes
    counts = Counter(job.state for job in converted.jobs)
    by_state = ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state])
    yield f"Jobs: {len(converted.jobs):,}{f' ({by_state})' if counts else ''}; the next id is {converted.last_id + 1}"
    overrides = (quotas.default_user, quotas.default_project, *quotas.users.values(), *quotas.projects.values())
    yield f"Reservations: {sum(reservation.cancelled_at is None for reservation in controls.reservations)}"
    yield f"Quota overrides: {sum(limits != NO_LIMITS for limits in overrides)}"
    yield f"Fair share: {plural(len(converted.usage), 'user')}"
    allowed = "all" if controls.allowed_gpus is None else format_ids(controls.allowed_gpus) or "none"
    yield f"Allowed GPUs: {'as daemon.gpus says' if gpus_configured else allowed}"
    running: dict[str, list[int]] = {}
    for job in converted.jobs:
        if job.id in traces:
            running.setdefault(_standing(job, traces[job.id]), []).append(job.id)
    yield from (f"{standing}: {_ids(ids)}" for standing, ids in running.items())
    yield from (f"Held: {_ids(ids)}, because {_HOLDS[hold]}" for hold, ids in converted.held.items())
