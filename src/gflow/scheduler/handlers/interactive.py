"""Services and allocations: when one is ready, when it has been idle for too long, and when it is in the way."""

from gflow.model.job import Job, Stop
from gflow.model.measures import Alert, HostUse
from gflow.model.text.units import format_span
from gflow.scheduler.events import Listening, TellTerminals
from gflow.scheduler.policy.fit.capacity import Capacity, PendingReason
from gflow.scheduler.policy.fit.inventory import Inventory
from gflow.scheduler.state import Observation, QueueState

_BUSY_CORES = 0.05
_LONGEST_WARNING_SECS = 600


def listening(queue: QueueState, event: Listening, now: float) -> None:
    if (job := queue.jobs.get(event.job)) and job.id in queue.allocations and job.run == event.run:
        queue.set_port(job, event.port, now, event.may_be_loading)


def last_used_at(last: Observation, use: HostUse, has_a_busy_gpu: bool, now: float) -> float:
    cpu_secs = (use.cpu_secs or 0) - (last.cpu_secs or 0)
    is_busy = has_a_busy_gpu or cpu_secs > _BUSY_CORES * (now - last.at)
    return now if is_busy else min(now, max(last.used_at or last.at, use.terminal_used_at or 0))


def check_idle_time(queue: QueueState, job: Job, last: Observation, used_at: float, now: float) -> list[Alert]:
    """Warns for the last quarter of its idle timeout, and then stops it."""
    timeout = job.spec.idle_timeout
    if not timeout or job.stop is not None or now - used_at < timeout - min(timeout / 4, _LONGEST_WARNING_SECS):
        return []
    span = format_span(timeout)
    alert = Alert("idle_timeout", f"it is idle, and will be ended once that has lasted {span}")
    if alert.kind not in last.alerts:
        left = format_span(max(used_at + timeout - now, queue.policy.watch_every_secs))
        queue.out.effects.append(TellTerminals(job.id, f"Job {job.id} is idle, and ends in {left} unless it is used."))
    elif now - used_at >= timeout:
        queue.stop(job, Stop.CANCEL, now, f"it was ended after {span} with its GPUs, CPUs and terminals idle")
        return []
    return [alert]


def kept_waiting(queue: QueueState, now: float) -> Job | None:
    """A job that cannot start until somebody ends an allocation or a service, whatever else ends."""
    lasting = [each for each in queue.allocations.values() if each.shape.open_ended and each.gpus]
    if not (lasting and queue.ready):
        return None
    inventory = Inventory(queue, now)
    beside, alone = Capacity(inventory, lasting, now), Capacity(inventory, (), now)
    for kind in queue.ready.kinds.values():
        _, batch = next(iter(kind.heads[0][1]))
        fits_alone = not isinstance(alone.place(batch.shape, batch.size), PendingReason)
        if fits_alone and beside.place(batch.shape, batch.size) is PendingReason.GPUS:
            return batch.head
    return None


def check_in_the_way(queue: QueueState, job: Job, last: Observation, waiting: Job | None) -> list[Alert]:
    allocation = queue.allocations[job.id]
    if waiting is None or job.stop is not None or not (allocation.shape.open_ended and allocation.gpus):
        return []
    cause = f"job {waiting.id} of {waiting.spec.user} waits for its GPUs, and it has no time limit"
    alert = Alert("in_the_way", f"{cause}; end it with gcancel {job.id} when you can")
    if alert.kind not in last.alerts:
        queue.out.effects.append(TellTerminals(job.id, f"Job {job.id}: {alert.text}."))
    return [alert]
