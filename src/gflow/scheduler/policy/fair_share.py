"""Who has used the GPUs least, lately."""

from collections import defaultdict
from collections.abc import Iterable
from math import exp2

from gflow.model.rules import FairShareUsage, Policy
from gflow.scheduler.policy.demand import Allocation
from gflow.scheduler.policy.ready import Factor


def _decayed(usage: FairShareUsage, policy: Policy, now: float) -> float:
    return usage.gpu_seconds * exp2((usage.at - now) / policy.half_life_secs) if now > usage.at else usage.gpu_seconds


def charged(usage: FairShareUsage | None, gpu_seconds: float, policy: Policy, now: float) -> FairShareUsage:
    return FairShareUsage(gpu_seconds + (_decayed(usage, policy, now) if usage else 0), now)


def factors(usage: dict[str, FairShareUsage], running: Iterable[Allocation], policy: Policy, now: float) -> Factor:
    """Each user's standing: 1 with no usage, falling towards 0 with their share of all of it."""
    if not policy.fair_share:
        return lambda user: 1.0
    used = {user: _decayed(entry, policy, now) for user, entry in usage.items()}
    for allocation in running:
        if allocation.gpus and allocation.job.started_at is not None and now > allocation.job.started_at:
            user = allocation.shape.user
            used[user] = used.get(user, 0) + len(allocation.gpus) * (now - allocation.job.started_at)
    scale = -len(used) / (sum(used.values()) or 1)
    nine_decimals = {user: (exp2(scale * seconds) * 1e9 + 0.5) // 1 / 1e9 for user, seconds in used.items()}
    return defaultdict(lambda: 1.0, nine_decimals).__getitem__
