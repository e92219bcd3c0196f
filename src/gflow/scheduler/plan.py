"""What one pass decides, job by job: who starts, who gives way, and for whom resources are held.

Each job that is considered starts if it fits, else takes the place of preemptible jobs if that makes it fit, else may
become the one held job. A plan only reads the books; `dispatch` applies it.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from msgspec import structs

from gflow.model.job import Job
from gflow.model.rules import Turn
from gflow.scheduler import backfill, preemption
from gflow.scheduler.backfill import Hold
from gflow.scheduler.books import Books
from gflow.scheduler.demand import Bounds, Shape, Size, Tenant, demand_of, tenant_of
from gflow.scheduler.ledger import Tally
from gflow.scheduler.ready import Kind
from gflow.scheduler.room import Lack, Placement, Room
from gflow.scheduler.site import Site


class Start(NamedTuple):
    job: Job
    gpus: tuple[int, ...]
    fills_for: int | None


class Plan:
    def __init__(self, books: Books, now: float) -> None:
        self._books, self._policy, self.now = books, books.policy, now
        self.starts: list[Start] = []
        self.victims: list[Job] = []
        self.claims: dict[int, tuple[int, ...]] = {}
        """Jobs that start as soon as preempted ones are gone, and the GPUs put aside for them."""
        self.hold: Hold | None = None
        self.turns = backfill.after_lapse(books.turns, books.policy, now)
        self.lapsed = now < self.turns.lapsed_until
        self.room = Room(Site(books, now), (backfill.as_expected(t, now) for t in books.tenants.values()), now)
        self.planned = Tally()

        self.kept = {turn.job: turn for turn in self.turns.kept if turn.job in books.ready}
        self.out_of_turn = list(self.turns.out_of_turn)
        self.seen: set[int] = set()
        self.out_of_quota: set[Shape] = set()
        self.seeking = books.policy.queue == "backfill"
        """The held job is still to be found."""
        self.can_preempt = any(tenant.shape.preemptible for tenant in books.tenants.values())
        self.changes = 0

        self._with_hold = self.planned
        self._leaving = {job_id for job_id, tenant in books.tenants.items() if tenant.job.stop}
        self._withheld = False
        self._cannot_hold: set[Shape] = set()
        # These hold until the room or the hold changes.
        self._reliefs: dict[int, Tally] = {}
        self._rooms: dict[tuple[int, bool], Room] = {}
        self._bounds: dict[tuple[Kind, int], Bounds] = {}

    # Questions.

    def lack(self, shape: Shape, size: Size) -> Lack | None:
        """What keeps a job that this pass left waiting from starting."""
        if self._books.starts_nothing:
            return Lack.DRAIN
        placement = self._place(self.room, shape, size)
        ledger = self._books.ledger
        if placement is not Lack.MEMORY and ledger.group_is_full(shape, self.planned):
            return Lack.GROUP
        if placement is not Lack.MEMORY and ledger.quota_in_the_way(shape, self.planned):
            return Lack.QUOTA
        return placement if isinstance(placement, Lack) else None

    def quota_is_held(self, shape: Shape) -> bool:
        """What the held job needs of a quota or a group limit is held for it too."""
        return self._books.ledger.blocks(shape, self._with_hold)

    def bounds_for(self, kind: Kind, priority: int) -> Bounds:
        """The sizes with which a job of at most this priority could start, preempt or hold."""
        key = (kind, priority if self.can_preempt else 0)
        if key not in self._bounds:
            room, shape = self._without_victims(priority), kind.shape
            if self.hold is not None:
                self._bounds[key] = self.hold.bounds(room, shape)
            else:
                holding = self._emptied(priority).most_memory(shape) if self.seeking else -1
                self._bounds[key] = Bounds(max(room.most_memory(shape), holding), -1, 0)
        return self._bounds[key]

    def is_blocked(self, shape: Shape, priority: int) -> bool:
        """By a quota or a group limit, even if all who would give way to this priority did."""
        return self._books.ledger.blocks(shape, self._relieved(priority))

    def matters(self, shape: Shape, priority: int, size: Size) -> bool:
        """Whether a job of at most this priority could start, preempt or hold."""
        if not isinstance(self._place(self._without_victims(priority), shape, size), Lack):
            return True
        may_hold = self.seeking and shape not in self._cannot_hold
        return may_hold and not isinstance(self._emptied(priority).place(shape, size), Lack)

    def could_hold(self, job: Job) -> bool:
        return not isinstance(self._emptied(job.spec.priority).place(*demand_of(job.spec, self._policy)), Lack)

    # Decisions.

    def consider(self, job: Job) -> None:
        if job.id in self.seen:
            return
        self.seen.add(job.id)
        shape, size = demand_of(job.spec, self._policy)
        is_over_quota = self._books.ledger.blocks(shape, self.planned)
        placement = Lack.QUOTA if is_over_quota else self._place(self.room, shape, size)
        if not isinstance(placement, Lack):
            self._start(job, shape, size, placement)
        elif not (self.can_preempt and self._claim(job, shape, size)):
            if is_over_quota:
                self.out_of_quota.add(shape)
            if self.seeking:
                self._try_to_hold(job, shape, placement)

    def start_children(self) -> None:
        """A job may be waiting for one that it submitted, so what waits for the parent must not keep back the child.

        One child at a time is enough for that, and delays the others least.
        """
        books = self._books
        if not books.ready.children:
            return
        busy = {tenant.job.spec.parent for tenant in self.room.tenants}
        for parent in [t for t in books.tenants.values() if t.job.id in books.ready.children and t.job.id not in busy]:
            child = next(iter(books.ready.children[parent.job.id].values()))
            shape, size = demand_of(child.spec, self._policy)
            room = Room(self.room.site, self.room.tenants, self.now)
            if not parent.gpus:
                room.cpu_slots = 1  # the parent's own
            passes = self.hold is not None and self.hold.waits_for(parent)
            placement = room.place(shape, size) if passes else self._place(room, shape, size)
            if not isinstance(placement, Lack) and not books.ledger.blocks(shape, self.planned):
                self._start(child, shape, size, placement)

    def note_turns(self) -> None:
        lapses, hold = self.turns.lapses, self.hold
        if hold is not None and not self._withheld:
            self._withheld = any(map(self._is_withheld_from, self._books.ready.kinds.values()))
        for start in self.starts:
            if self.kept.pop(start.job.id, None):
                lapses = 0
        kept = {job_id: Turn(job_id) for job_id in self.kept}
        if hold is not None and self._withheld:
            earlier = self.kept.get(hold.job.id, Turn(hold.job.id)).unknown_since
            since = None if hold.start is not None else self.now if earlier is None else earlier
            kept[hold.job.id] = Turn(hold.job.id, since)
        current = {*kept, *(tenant.job.id for tenant in self.room.tenants)} if self.out_of_turn else ()
        out_of_turn = tuple(job_id for job_id in dict.fromkeys(self.out_of_turn) if job_id in current)
        self.turns = structs.replace(self.turns, kept=tuple(kept.values()), lapses=lapses, out_of_turn=out_of_turn)

    def _place(self, room: Room, shape: Shape, size: Size) -> Placement:
        placement = room.place(shape, size)
        hold = self.hold
        if hold is None or isinstance(placement, Lack):
            return placement
        beside = self._place_beside(hold, room, shape, size)
        if not isinstance(beside, Lack):
            return beside
        if shape.preemptible or hold.ends_in_time(shape, size):
            return placement
        self._withheld = True
        return Lack.HOLD

    def _place_beside(self, hold: Hold, room: Room, shape: Shape, size: Size) -> Placement:
        return Lack.HOLD if self.quota_is_held(shape) else hold.place_beside(room, shape, size)

    def _start(self, job: Job, shape: Shape, size: Size, gpus: tuple[int, ...]) -> None:
        hold, fills_for = self.hold, None
        if hold is not None and isinstance(self._place_beside(hold, self.room, shape, size), Lack):
            fills_for, self._withheld = hold.job.id, True
        self.starts.append(Start(job, gpus, fills_for))
        self._move_in(tenant_of(job, self._policy, gpus, self.now), stays=fills_for is None)

    def _claim(self, job: Job, shape: Shape, size: Size) -> bool:
        def place(gone: set[int]) -> Placement:
            if self._books.ledger.blocks(shape, self._planned_less(t for t in self.room.tenants if t.job.id in gone)):
                return Lack.QUOTA
            staying = (tenant for tenant in self.room.tenants if tenant.job.id not in gone)
            return self._place(Room(self.room.site, staying, self.now), shape, size)

        priority, as_held = job.spec.priority, job.id if self.seeking or job.id in self.kept else None
        candidates = [
            tenant
            for tenant in self.room.tenants
            if tenant.job.id not in self._leaving and preemption.gives_way(tenant, priority, as_held)
        ]
        victims = preemption.choose_victims(candidates, lambda gone: not isinstance(place(self._leaving | gone), Lack))
        if victims is None:
            return False
        if any(victim.job.spec.priority >= priority for victim in victims):  # or they might come back ahead of it
            self.kept.setdefault(job.id, Turn(job.id))
        self.victims += (victim.job for victim in victims)
        self._leaving.update(victim.job.id for victim in victims)
        gpus = place(self._leaving)
        assert not isinstance(gpus, Lack)
        self.claims[job.id] = gpus
        self._move_in(tenant_of(job, self._policy, gpus, self.now), stays=True)
        return True

    def _move_in(self, tenant: Tenant, stays: bool) -> None:
        self.room.add(tenant)
        self.planned.count(tenant.job, 1, running=True)
        if self.hold is not None and stays:
            self._with_hold.count(tenant.job, 1, running=True)
            self.hold.admit(tenant)
        self._changed()

    def _try_to_hold(self, job: Job, shape: Shape, lack: Lack) -> None:
        not_before = self._earliest_hold(job, shape, lack)
        if not_before is not None:
            self.hold = backfill.plan_hold(job, self.room, self.lapsed, not_before)
        if self.hold is None:
            self.kept.pop(job.id, None)
            if self.could_hold(job):  # but for a reservation or a slot, which would stop the rest of its lane too
                self._cannot_hold.add(shape)
            return
        self.seeking = False
        self._with_hold = self.planned.copy()
        self._with_hold.count(job, 1, running=True)
        self._withheld = job.id in self.kept or any(index in self.room.open for index in self.hold.gpus)
        self._changed()

    def _earliest_hold(self, job: Job, shape: Shape, lack: Lack) -> float | None:
        """None if what the job lacks is no reason to hold anything."""
        if lack is Lack.QUOTA:  # only for the part that it lent to jobs that fill in
            fillers = [tenant for tenant in self.room.tenants if tenant.job.fills_for == job.id]
            if job.id not in self.kept or self._books.ledger.blocks(shape, self._planned_less(fillers)):
                return None
            return max((tenant.end for tenant in fillers if not tenant.shape.preemptible), default=self.now)
        # Any job without a GPU that ends frees a slot, so a slot is waited for in place only by one that has a turn.
        return None if lack is Lack.CPU_SLOT and job.id not in self.kept else self.now

    def _is_withheld_from(self, kind: Kind) -> bool:
        """With no GPU idle for it, the hold may still be keeping memory or quota from a job."""
        unheld = Bounds(self.room.most_memory(kind.shape), -1, 0)
        if unheld.memory_mb < 0:
            return False
        lanes = (lane for lane in kind.lanes.values() if unheld.admit(lane.floor))
        heads = (lane.first(-1, unheld) for lane in lanes if not self._books.ledger.blocks(lane.shape, self.planned))
        waiting = (head[1] for head in heads if head and head[1].id not in self.seen)
        return any(self.lack(*demand_of(job.spec, self._policy)) is Lack.HOLD for job in waiting)

    def _changed(self) -> None:
        self.changes += 1
        self._reliefs.clear()
        self._rooms.clear()
        self._bounds.clear()

    # What might be.

    def _without_victims(self, priority: int) -> Room:
        if not self.can_preempt:
            return self.room
        if (priority, False) not in self._rooms:
            staying = (tenant for tenant in self._staying(priority) if tenant.job.id not in self._leaving)
            self._rooms[priority, False] = Room(self.room.site, staying, self.now)
        return self._rooms[priority, False]

    def _emptied(self, priority: int) -> Room:
        """The most that waiting can bring: an empty machine or, during a lapse, one with the endless jobs."""
        if (priority, True) not in self._rooms:
            staying = [tenant for tenant in self._staying(priority) if tenant.end == inf] if self.lapsed else []
            self._rooms[priority, True] = Room(self.room.site, staying, self.now)
        return self._rooms[priority, True]

    def _relieved(self, priority: int) -> Tally:
        """The planned use of quotas, less that of the jobs that would give way."""
        if self.can_preempt and priority not in self._reliefs:
            staying = {tenant.job.id for tenant in self._without_victims(priority).tenants}
            self._reliefs[priority] = self._planned_less(t for t in self.room.tenants if t.job.id not in staying)
        return self._reliefs.get(priority, self.planned)

    def _planned_less(self, tenants: Iterable[Tenant]) -> Tally:
        tally = self.planned.copy()
        for tenant in tenants:
            tally.count(tenant.job, -1, running=True)
        return tally

    def _staying(self, priority: int) -> list[Tenant]:
        return [tenant for tenant in self.room.tenants if not preemption.gives_way(tenant, priority)]
