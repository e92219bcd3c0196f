"""The hold that keeps resources for the first blocked job, and what may use them meanwhile."""

from bisect import bisect_left
from math import inf

from msgspec import structs

from gflow.model.job import Job
from gflow.model.rules import Policy, Turns
from gflow.scheduler.demand import Bounds, Shape, Size, Tenant, demand_of, tenant_of
from gflow.scheduler.preemption import gives_way
from gflow.scheduler.room import Lack, Placement, Room

_MAX_LAPSE_DOUBLINGS = 3
STUCK_AFTER_SECS = 300


def as_expected(tenant: Tenant, now: float) -> Tenant:
    """A job that has outlived its KILL, as in a hung driver, may stay for ever."""
    return tenant._replace(end=inf) if tenant.end + STUCK_AFTER_SECS <= now else tenant


class Hold:
    def __init__(self, job: Job, gpus: tuple[int, ...], start: float | None, then: Room, now: float) -> None:
        self.job, self.gpus, self.start = job, gpus, start
        self._then, self._now = then, now
        """The machine as it will be when the held job starts, with it."""
        then.add(tenant_of(job, then.site.policy, gpus, then.now))

    def longest_fill(self, shape: Shape) -> float:
        """The longest limit with which a job may use what is held."""
        return self._then.site.policy.fill_secs if self.start is None else self.start - self._now - shape.grace

    def ends_in_time(self, shape: Shape, size: Size) -> bool:
        return size.limit <= self.longest_fill(shape)

    def bounds(self, room: Room, shape: Shape) -> Bounds:
        memory = room.most_memory(shape)
        # Whether a reservation lets this user past the hold is left to the exact test.
        if shape.preemptible or (shape.gpus and any(r.start <= self._now for r in room.site.reservations)):
            return Bounds(memory, -1, 0)
        beside = -1 if shape.cpus > max(0, self._then.free_cpus) else room.most_memory(shape, self.gpus)
        return Bounds(min(beside, max(0, self._then.free_mb)), memory, self.longest_fill(shape))

    def place_beside(self, room: Room, shape: Shape, size: Size) -> Placement:
        """Where a job could run on after the held one has started, or within its user's own reservation."""
        everything = set(room.site.order) if shape.gpus and room.site.reservations else None
        if everything and (own := room.set_aside_for(shape)):
            placement = room.place(shape, size, avoid=everything.difference(own))
            if not isinstance(placement, Lack):
                return placement
        placement = room.place(shape, size, avoid=self.gpus)
        if isinstance(placement, Lack) or self.holds_on_host(shape, size):
            return Lack.HOLD
        # Beside a reservation by count, any GPU that it takes may be one that the held job is then not allowed.
        if everything and self._then.place(shape, size, avoid=everything.difference(placement)) is Lack.RESERVATION:
            return Lack.HOLD
        return placement

    def holds_on_host(self, shape: Shape, size: Size) -> bool:
        return self._then.lacks_on_host(shape, size) is not None

    def waits_for(self, tenant: Tenant) -> bool:
        needs_its_memory = self._then.site.host_memory(tenant.shape, tenant.size) > max(0, self._then.free_mb)
        needs_its_cpus = tenant.shape.cpus > max(0, self._then.free_cpus)
        return needs_its_memory or needs_its_cpus or not set(tenant.gpus).isdisjoint(self.gpus)

    def admit(self, tenant: Tenant) -> None:
        if not self.ends_in_time(tenant.shape, tenant.size):
            self._then.add(tenant)


def plan_hold(job: Job, room: Room, only_if_known: bool, not_before: float = 0) -> Hold | None:
    """Finds the earliest time by which the limits of the running jobs make room for `job`."""
    site, now = room.site, room.now
    shape, size = demand_of(job.spec, site.policy)
    staying = [tenant for tenant in room.tenants if not gives_way(tenant, job.spec.priority, job.id)]
    free_at = {index: tenant.end for tenant in sorted(staying, key=lambda t: t.end) for index in tenant.gpus}
    latest_first = sorted(site.order, key=lambda index: -free_at.get(index, now))

    def at(time: float) -> Room:
        return Room(site, (tenant for tenant in staying if tenant.end > time), time)

    def fits(time: float) -> bool:
        return not isinstance(at(time).place(shape, size), Lack)

    ends = sorted({max(now, tenant.end) for tenant in staying if not_before <= max(now, tenant.end) < inf})
    # Without reservations, what fits once fits ever after.
    later = ends if site.reservations else ends[bisect_left(ends, True, key=fits) :]
    for start in later:
        then = at(start)
        # Holding the GPUs that come free last leaves those that are free now for others.
        gpus = then.place(shape, size, first=latest_first)
        if not isinstance(gpus, Lack):
            return Hold(job, gpus, start, then, now)

    endless = [tenant for tenant in staying if tenant.end == inf]
    if only_if_known or not isinstance(Room(site, endless, now).place(shape, size), Lack):
        return None
    gpus = Room(site, (), now).place(shape, size, first=sorted(site.order, key=lambda i: free_at.get(i, 0)))
    if isinstance(gpus, Lack):
        return None
    return Hold(job, gpus, None, Room(site, (t for t in endless if not set(t.gpus) & set(gpus)), now), now)


def lapse_time(turns: Turns, policy: Policy) -> float | None:
    since = [turn.unknown_since for turn in turns.kept if turn.unknown_since is not None]
    return min(since) + policy.max_hold_secs if since else None


def after_lapse(turns: Turns, policy: Policy, now: float) -> Turns:
    """Ends holds that have waited too long for a job with no limit.

    The pause covers every job, or a row of wide jobs would idle the machine in turn. It doubles with each
    lapse that follows another, so that a notebook left open for weeks costs little.
    """
    due = lapse_time(turns, policy)
    if due is None or now < due:
        return turns
    pause = max(policy.max_hold_secs, 1) * 2 ** min(turns.lapses, _MAX_LAPSE_DOUBLINGS)
    known = tuple(turn for turn in turns.kept if turn.unknown_since is None)
    return structs.replace(turns, kept=known, lapsed_until=now + pause, lapses=turns.lapses + 1)
