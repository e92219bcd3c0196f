"""Who has used the GPUs least, lately."""

from collections.abc import Iterable

from gflow.model.rules import Policy, Usage
from gflow.scheduler.demand import Tenant
from gflow.scheduler.ready import Factor


def _decayed(usage: Usage, policy: Policy, now: float) -> float:
    return usage.gpu_seconds * float(2 ** (-max(0, now - usage.at) / policy.half_life_secs))


def charged(usage: Usage | None, gpu_seconds: float, policy: Policy, now: float) -> Usage:
    return Usage(gpu_seconds + (_decayed(usage, policy, now) if usage else 0), now)


def factors(usage: dict[str, Usage], running: Iterable[Tenant], policy: Policy, now: float) -> Factor:
    """Each user's standing: 1 with no usage, falling towards 0 with their share of all of it."""
    used = {user: _decayed(entry, policy, now) for user, entry in usage.items()} if policy.fair_share else {}
    for tenant in running if policy.fair_share else ():
        if tenant.gpus and tenant.job.started_at is not None and now > tenant.job.started_at:
            user = tenant.shape.user
            used[user] = used.get(user, 0) + len(tenant.gpus) * (now - tenant.job.started_at)
    total = sum(used.values())
    if not total:
        return lambda user: 1.0
    scale = -len(used) / total
    return lambda user: int(2 ** (scale * used.get(user, 0)) * 1e9 + 0.5) / 1e9
