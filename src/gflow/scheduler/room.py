"""The machine with a given set of jobs on it, now or in a plan, and whether one more fits."""

from collections.abc import Collection, Iterable
from enum import Enum

from gflow.model.reservations import Reservation
from gflow.scheduler import calendar, topology
from gflow.scheduler.demand import Shape, Size, Tenant
from gflow.scheduler.site import Site


class Lack(Enum):
    """The first rule that keeps a ready job from starting."""

    DRAIN = "drain"
    MEMORY = "memory"
    CPUS = "cpus"
    GROUP = "group"
    QUOTA = "quota"
    CPU_SLOT = "cpu_slot"
    GPUS = "gpus"
    RESERVATION = "reservation"
    HOLD = "hold"


Placement = tuple[int, ...] | Lack


class Room:
    def __init__(self, site: Site, tenants: Iterable[Tenant], now: float) -> None:
        self.site, self.now = site, now
        self.tenants: list[Tenant] = []
        self.free_mb = site.machine.memory_mb
        self.free_cpus = site.machine.cpus
        self.cpu_slots = site.policy.max_cpu_jobs
        self._declared_mb: dict[int, int] = {}
        self._exclusive: set[int] = set()
        self.add(*tenants)

    def add(self, *tenants: Tenant) -> None:
        for tenant in tenants:
            self.free_mb -= self.site.host_memory(tenant.shape, tenant.size)
            self.free_cpus -= tenant.shape.cpus
            self.cpu_slots -= not tenant.gpus
            if tenant.shape.shared:
                for index in tenant.gpus:
                    self._declared_mb[index] = self._declared_mb.get(index, 0) + tenant.size.gpu_memory_mb
            else:
                self._exclusive.update(tenant.gpus)
        self.tenants += tenants
        shared, foreign = self._declared_mb, self.site.foreign
        closed = self._exclusive | self.site.trespassed if self.site.trespassed else self._exclusive
        self.open = [i for i in self.site.order if i not in closed and (i in shared or i not in foreign)]
        """The GPUs that are idle or in shared use."""
        self.idle = [index for index in self.open if index not in shared]
        self._fences: dict[tuple[str, int], calendar.Fence] = {}

    def lacks_on_host(self, shape: Shape, size: Size) -> Lack | None:
        memory = self.site.host_memory(shape, size)
        if memory and memory > self.free_mb:
            return Lack.MEMORY
        if shape.cpus and shape.cpus > self.free_cpus:
            return Lack.CPUS
        return Lack.CPU_SLOT if not shape.gpus and self.cpu_slots <= 0 else None

    def place(self, shape: Shape, size: Size, avoid: Collection[int] = (), first: Collection[int] = ()) -> Placement:
        """The GPUs that such a job would get, none of `avoid` and preferably of `first`, or what it lacks."""
        if lack := self.lacks_on_host(shape, size):
            return lack
        if not shape.gpus:
            return ()
        candidates = self.candidates(shape, size)
        if avoid:
            candidates = [index for index in candidates if index not in avoid]
        if len(candidates) < shape.gpus:
            return Lack.GPUS
        ahead = self.site.reservations and self.reservations_ahead(shape, size)
        fence = self._fence(shape.user, ahead) if ahead else None
        if first:
            candidates = [i for i in first if i in candidates] + [i for i in candidates if i not in first]
        elif self.site.distances:
            allowed = tuple(index for index in candidates if fence is None or index not in fence.barred)
            candidates = topology.best_first(self.site.distances, allowed, tuple(self.idle), shape.gpus)
        if fence is not None:
            candidates = fence.pick(candidates, shape.gpus)
            if len(candidates) < shape.gpus:
                return Lack.RESERVATION
        return tuple(sorted(candidates[: shape.gpus]))

    def most_memory(self, shape: Shape, avoid: Collection[int] = ()) -> float:
        """The most host memory with which a job of this shape could fit; negative if none could."""
        if shape.gpus > sum(index not in avoid for index in self._of_kind(shape)):
            return -1
        if (not shape.gpus and self.cpu_slots <= 0) or (shape.cpus and shape.cpus > self.free_cpus):
            return -1
        return max(0, self.free_mb)

    def candidates(self, shape: Shape, size: Size) -> list[int]:
        """The GPUs that could take such a job, reservations aside."""
        wanted, usable = size.gpu_memory_mb, self._of_kind(shape)
        if shape.shared:
            return [index for index in usable if (free := self.free_gpu_mb(index)) is None or wanted <= free]
        if wanted:
            return [index for index in usable if wanted <= (self.site.capacity_mb[index] or wanted)]
        return usable

    def _of_kind(self, shape: Shape) -> list[int]:
        usable = self.open if shape.shared else self.idle
        return usable if shape.gpu_model is None else [i for i in usable if self.site.is_model(i, shape.gpu_model)]

    def free_gpu_mb(self, index: int) -> int | None:
        capacity = self.site.capacity_mb[index]
        if capacity is None:
            return None
        if index in self._declared_mb:
            return capacity - self._declared_mb[index] - self.site.undeclared_mb.get(index, 0)
        return capacity - self.site.outside_mb.get(index, 0)

    def reservations_ahead(self, shape: Shape, size: Size) -> list[Reservation]:
        """Those that such a job, started now, must be taken to live to see."""
        span = self.site.policy.reservation_lookahead_secs if shape.endless else size.limit + shape.grace
        now = self.now
        return [r for r in self.site.reservations if r.end > now and (r.start <= now or r.start < now + span)]

    def set_aside_for(self, shape: Shape) -> Collection[int]:
        """The GPUs on which such a job would run within its user's present reservations."""
        own = [r for r in self.site.reservations if r.user == shape.user and r.start <= self.now]
        if any(reservation.count for reservation in own):
            _, owed = calendar.unused_counts(self.site.reservations, self.site.order, self.tenants, self.now, self.now)
            if owed[shape.user] >= shape.gpus:
                return self.site.order
        return [index for reservation in own for index in reservation.indices]

    def _fence(self, user: str, ahead: list[Reservation]) -> calendar.Fence:
        # Everyone who holds none of these reservations meets the same fence.
        key = (user if any(reservation.user == user for reservation in ahead) else "", len(ahead))
        if key not in self._fences:
            gpus = [*self.open, *self._exclusive.intersection(self.site.order)]
            self._fences[key] = calendar.fence(user, ahead, gpus, self.tenants, self.now)
        return self._fences[key]
