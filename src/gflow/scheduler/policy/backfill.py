"""The reservation that keeps resources for the first blocked job, and what may use them meanwhile."""

from bisect import bisect_left
from math import inf

from msgspec import structs

from gflow.model.job import Job
from gflow.model.rules import Policy, Turns
from gflow.scheduler.policy.capacity import Capacity, PendingReason, Placement
from gflow.scheduler.policy.demand import Allocation, Bounds, Shape, Size, allocation_of, demand_of
from gflow.scheduler.policy.preemption import gives_way

_MAX_LAPSE_DOUBLINGS = 3
STUCK_AFTER_SECS = 300


def as_expected(allocation: Allocation, now: float) -> Allocation:
    """A job that has outlived its KILL, as in a hung driver, may stay for ever."""
    return allocation._replace(end=inf) if allocation.end + STUCK_AFTER_SECS <= now else allocation


class BackfillReservation:
    def __init__(self, job: Job, gpus: tuple[int, ...], start: float | None, then: Capacity, now: float) -> None:
        self.job, self.gpus, self.start = job, gpus, start
        self._then, self._now = then, now
        """The machine as it will be when the held job starts, with it."""
        then.add(allocation_of(job, then.inventory.policy, gpus, then.now))

    def longest_fill(self, shape: Shape) -> float:
        """The longest limit with which a job may use what is held."""
        return self._then.inventory.policy.fill_secs if self.start is None else self.start - self._now - shape.grace

    def ends_in_time(self, shape: Shape, size: Size) -> bool:
        return size.limit <= self.longest_fill(shape)

    def bounds(self, capacity: Capacity, shape: Shape) -> Bounds:
        memory = capacity.most_memory(shape)
        # Whether a reservation lets this user past the hold is left to the exact test.
        if shape.preemptible or (shape.gpus and any(r.start <= self._now for r in capacity.inventory.reservations)):
            return Bounds(memory, -1, 0)
        beside = -1 if shape.cpus > max(0, self._then.free_cpus) else capacity.most_memory(shape, self.gpus)
        return Bounds(min(beside, max(0, self._then.free_mb)), memory, self.longest_fill(shape))

    def place_beside(self, capacity: Capacity, shape: Shape, size: Size) -> Placement:
        """Where a job could run on after the held one has started, or within its user's own reservation."""
        everything = set(capacity.inventory.order) if shape.gpus and capacity.inventory.reservations else None
        if everything and (own := capacity.set_aside_for(shape)):
            placement = capacity.place(shape, size, avoid=everything.difference(own))
            if not isinstance(placement, PendingReason):
                return placement
        placement = capacity.place(shape, size, avoid=self.gpus)
        if isinstance(placement, PendingReason) or self.reserves_on_host(shape, size):
            return PendingReason.BACKFILL
        # Beside a reservation by count, any GPU that it takes may be one that the held job is then not allowed.
        if (
            everything
            and self._then.place(shape, size, avoid=everything.difference(placement)) is PendingReason.RESERVATION
        ):
            return PendingReason.BACKFILL
        return placement

    def reserves_on_host(self, shape: Shape, size: Size) -> bool:
        return self._then.host_shortage(shape, size) is not None

    def waits_for(self, allocation: Allocation) -> bool:
        needs_its_memory = self._then.inventory.host_memory(allocation.shape, allocation.size) > max(
            0, self._then.free_mb
        )
        needs_its_cpus = allocation.shape.cpus > max(0, self._then.free_cpus)
        return needs_its_memory or needs_its_cpus or not set(allocation.gpus).isdisjoint(self.gpus)

    def admit(self, allocation: Allocation) -> None:
        if not self.ends_in_time(allocation.shape, allocation.size):
            self._then.add(allocation)


def plan_reservation(
    job: Job, capacity: Capacity, only_if_known: bool, not_before: float = 0
) -> BackfillReservation | None:
    """Finds the earliest time by which the limits of the running jobs make room for `job`."""
    inventory, now = capacity.inventory, capacity.now
    shape, size = demand_of(job.spec, inventory.policy)
    staying = [
        allocation for allocation in capacity.allocations if not gives_way(allocation, job.spec.priority, job.id)
    ]
    free_at = {
        index: allocation.end for allocation in sorted(staying, key=lambda t: t.end) for index in allocation.gpus
    }
    latest_first = sorted(inventory.order, key=lambda index: -free_at.get(index, now))

    def at(time: float) -> Capacity:
        return Capacity(inventory, (allocation for allocation in staying if allocation.end > time), time)

    def fits(time: float) -> bool:
        return not isinstance(at(time).place(shape, size), PendingReason)

    ends = sorted({max(now, allocation.end) for allocation in staying if not_before <= max(now, allocation.end) < inf})
    # Without reservations, what fits once fits ever after.
    later = ends if inventory.reservations else ends[bisect_left(ends, True, key=fits) :]
    for start in later:
        then = at(start)
        # Holding the GPUs that come free last leaves those that are free now for others.
        gpus = then.place(shape, size, first=latest_first)
        if not isinstance(gpus, PendingReason):
            return BackfillReservation(job, gpus, start, then, now)

    endless = [allocation for allocation in staying if allocation.end == inf]
    if only_if_known or not isinstance(Capacity(inventory, endless, now).place(shape, size), PendingReason):
        return None
    gpus = Capacity(inventory, (), now).place(
        shape, size, first=sorted(inventory.order, key=lambda i: free_at.get(i, 0))
    )
    if isinstance(gpus, PendingReason):
        return None
    return BackfillReservation(
        job, gpus, None, Capacity(inventory, (t for t in endless if not set(t.gpus) & set(gpus)), now), now
    )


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
