"""Services and allocations: when one is ready, and when it has been idle for too long."""

from collections.abc import Collection

from gflow.model.gpus import Gpu
from gflow.model.job import Job, Stop
from gflow.model.measures import Alert, HostUse
from gflow.model.text.units import format_span
from gflow.scheduler.events import Listening, TellTerminals
from gflow.scheduler.state import Observation, QueueState

_BUSY_CORES = 0.05
_LONGEST_WARNING_SECS = 600


def listening(queue: QueueState, event: Listening, now: float) -> None:
    if (job := queue.jobs.get(event.job)) and job.id in queue.allocations and job.run == event.run:
        queue.set_port(job, event.port, now)


def last_used_at(last: Observation, use: HostUse, gpus: Collection[Gpu], idle_gpus: int, now: float) -> float:
    """`gpus` are those of the job that report their load. Where there is none, its CPU time stands in."""
    cpu_secs = (use.cpu_secs or 0) - (last.cpu_secs or 0)
    is_busy = idle_gpus < len(gpus) if gpus else cpu_secs > _BUSY_CORES * (now - last.at)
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
        queue.stop(job, Stop.CANCEL, now, f"it was ended after {span} with its GPUs and terminals idle")
        return []
    return [alert]
