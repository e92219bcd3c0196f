"""Whose fault a failed prolog is: the GPU's, which is then drained, or the job's, which is then held.

One failure cannot tell. So the job is tried on other GPUs, and meanwhile only its owner avoids those where it failed.
"""

from gflow.model.gpus import Probe, Suspicion
from gflow.model.job import Job
from gflow.model.states import State
from gflow.scheduler.events import PrologPassed
from gflow.scheduler.handlers.gpus.gpu_health import drain_faulty
from gflow.scheduler.handlers.gpus.gpu_suspects import AVOIDED_SECS, change_each
from gflow.scheduler.handlers.submissions import SpecEditor
from gflow.scheduler.state import QueueState

_HELD_BEFORE_ITS_SWEEP_IS = 3


def failed(queue: QueueState, job: Job, gpus: tuple[int, ...], reason: str, now: float) -> None:
    """The job is back in the queue. It is held once it has failed twice, and no other GPU is left to try."""
    spec, tried = job.spec, {index for index, each in _failures(queue) if each.jobs == (job.id,)}
    failure = Suspicion(spec.user, (job.id,), now + AVOIDED_SECS, probe=Probe.UNCLEAR, prolog=reason)
    for gpu in queue.machine.among(tuple(set(gpus) - tried)):
        queue.change_gpu(gpu.index, suspicions=(*queue.controls.gpus[gpu.index].suspicions, failure))
    if not tried or queue.devices.avoided_by(spec.user, spec.gpu_model, spec.gpus):
        return
    usable = queue.devices.matching(spec.gpu_model, spec.gpus).intersection(gpu.index for gpu in queue.devices.usable)
    has_one_gpu = len(usable) == 1  # then only another account's job can tell, so the failure is remembered
    if has_one_gpu and any(i in usable and each.user != spec.user for i, each in _failures(queue)):
        drain_faulty(queue, min(usable), reason, now)
        queue.change_gpu(min(usable), suspicions=())
        return
    held = {each.id for each in _hold(queue, job, reason, now)} - ({job.id} if has_one_gpu else set())
    change_each(queue, lambda each: None if each.prolog and each.jobs[0] in held else each)


def _hold(queue: QueueState, job: Job, reason: str, now: float) -> list[Job]:
    """Returns all that are now held of its sweep. That is not tried to its end, which would keep others waiting."""

    def members(state: State) -> list[Job]:
        return [queue.jobs[job_id] for job_id in queue.history.sweep_members_in(job.sweep, state)]

    earlier, editor = (
        [each for each in members(State.HOLD) if each.spec.held_for_prolog],
        SpecEditor(held_for_prolog=True),
    )
    rest = members(State.QUEUED) if len(earlier) + 1 >= _HELD_BEFORE_ITS_SWEEP_IS else []
    jobs = [job, *(each for each in rest if each.remote is None)]
    for each in jobs:
        queue.hold(each, now, reason)
        queue.edit(each, now, spec=editor.edited(each.spec))
    return earlier + jobs


def passed(queue: QueueState, event: PrologPassed, now: float) -> None:
    """What kept the job from starting may have gone since. So one failure is blamed, and the rest are tried anew."""
    if (job := queue.jobs.get(event.job)) is None:
        return
    gpus, user, failures = job.gpu_ids or (), job.spec.user, _failures(queue)
    own = [(index, each) for index, each in failures if each.jobs == (job.id,)]
    if own and not any(index in gpus and each.user == user for index, each in failures):
        first = min(each.until for _, each in own)
        for index, each in own:
            if each.until == first:
                drain_faulty(queue, index, each.prolog or "", now)
    for index, found in queue.devices.suspicions.items():
        kept = tuple(each for each in found if not (each.prolog and (index in gpus or (own and each.user == user))))
        if kept != found:
            queue.change_gpu(index, suspicions=kept)


def _failures(queue: QueueState) -> list[tuple[int, Suspicion]]:
    return [(index, each) for index, found in queue.devices.suspicions.items() for each in found if each.prolog]
