"""Who has used the machine how much, lately. Jobs with GPUs and jobs without are counted apart."""

from collections.abc import Iterable
from math import exp2

from gflow.model.job import Job
from gflow.model.rules import FairShareUsage, Policy
from gflow.scheduler.policy.demand import Allocation
from gflow.scheduler.policy.order import Order

_RESUMABLE_WEIGHT = 0.5


def charged(usage: FairShareUsage | None, job: Job, until: float, policy: Policy, now: float) -> FairShareUsage:
    """A user's usage, with this job's run up to `until` added."""
    gpu_seconds, cpu_seconds = _decayed(usage, policy, now) if usage else (0, 0)
    weight = _RESUMABLE_WEIGHT if job.spec.resumable else 1
    if job.spec.gpus:
        return FairShareUsage(gpu_seconds + weight * job.gpu_secs(until), now, cpu_seconds)
    seconds = max(0, until - (job.started_at or 0))
    return FairShareUsage(gpu_seconds, now, cpu_seconds + weight * seconds * max(job.spec.cpus, 1))


def order_at(now: float, usage: dict[str, FairShareUsage], running: Iterable[Allocation], policy: Policy) -> Order:
    if not policy.fair_share:
        return Order(policy, {}, {})
    usage = dict(usage)
    for allocation in running:
        user = allocation.shape.user
        usage[user] = charged(usage.get(user), allocation.job, now, policy, now)
    used = {user: _decayed(entry, policy, now) for user, entry in usage.items()}
    return Order(policy, *(_shares({user: each[at] for user, each in used.items() if each[at]}) for at in (0, 1)))


def _decayed(usage: FairShareUsage, policy: Policy, now: float) -> tuple[float, float]:
    kept = exp2((usage.at - now) / policy.half_life_secs) if now > usage.at else 1
    return usage.gpu_seconds * kept, usage.cpu_seconds * kept


def _shares(used: dict[str, float]) -> dict[str, float]:
    """To nine decimals, so that equal use gives equal shares."""
    scale = 1e9 / (sum(used.values()) or 1)
    return {user: (seconds * scale + 0.5) // 1 / 1e9 for user, seconds in used.items()}
