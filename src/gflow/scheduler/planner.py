"""One scheduling pass. It reads the books and proposes; `core` applies what it proposes.

Jobs are taken in order. Each starts if it fits, else takes the place of preemptible jobs if that makes it
fit, else may become the one job for which resources are held. Lanes are searched for the next job that could
do one of these, so the cost follows the number of lanes and of starts, and not that of waiting jobs.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec import structs

from gflow.model.job import Job
from gflow.model.quotas import Scope
from gflow.model.rules import Turn
from gflow.scheduler import backfill, preemption, seniority
from gflow.scheduler.backfill import Hold
from gflow.scheduler.books import Books
from gflow.scheduler.demand import Bounds, Shape, Size, Tenant, demand_of, tenant_of
from gflow.scheduler.lane import Lane
from gflow.scheduler.ledger import Tally
from gflow.scheduler.ready import priority_of
from gflow.scheduler.room import Lack, Placement, Room
from gflow.scheduler.site import Site

_GPUS_ON = Shape._fields.index("gpus")  # the fields before it say whose job it is
_KEPT_TURN, _OVERDUE = -3.0, -2.0  # these sort before every fair-share standing


class Start(NamedTuple):
    job: Job
    gpus: tuple[int, ...]
    fills_for: int | None


class Pass:
    def __init__(self, books: Books, now: float, find_hold: bool = False) -> None:
        """With `find_hold`, it names the held job even when nothing is free to hold."""
        self._books, self._policy, self.now = books, books.policy, now
        self.starts: list[Start] = []
        self.victims: list[Job] = []
        self.claims: dict[int, tuple[int, ...]] = {}
        """Jobs that start as soon as preempted ones are gone, and the GPUs put aside for them."""
        self.hold: Hold | None = None
        self.turns = backfill.after_lapse(books.turns, books.policy, now)
        self.lapsed = now < self.turns.lapsed_until
        self.room = Room(Site(books, now), books.tenants.values(), now)
        self.planned = Tally()

        self._with_hold = self.planned
        self._kept = {turn.job: turn for turn in self.turns.kept if turn.job in books.ready}
        self._leaving = {job_id for job_id, tenant in books.tenants.items() if tenant.job.stop}
        self._can_preempt = any(tenant.shape.preemptible for tenant in books.tenants.values())
        self._seeking = books.policy.queue == "backfill"
        self._find_hold = find_hold or bool(self._kept)
        self._withheld = False
        self._out_of_turn = list(self.turns.out_of_turn)
        self._seen: set[int] = set()
        self._cannot_hold: set[Shape] = set()
        self._rooms: dict[tuple[int, bool | None], Room] = {}
        self._bounds: dict[tuple[object, ...], Bounds] = {}
        self._heap: list[tuple[int, float, int, str | Job, Lane | None]] = []
        if not books.controls.draining and not self._spent():
            self._run()
        self._note_turns()

    def lack(self, shape: Shape, size: Size) -> Lack | None:
        """What keeps a job that this pass left waiting from starting."""
        if self._books.controls.draining:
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

    def _spent(self) -> bool:
        """Nothing more can come of this pass."""
        ready = self._books.ready
        if ready and (self._can_preempt or (self._seeking and self._find_hold)):
            return False
        return not (self.room.open and len(ready) > ready.cpu_jobs) and not (self.room.cpu_slots > 0 < ready.cpu_jobs)

    def _run(self) -> None:
        books, heap = self._books, self._heap
        factor = books.factors(self.now)
        for position, (name, user) in enumerate(books.ready.users.items()):
            heap.append((-max(user.priorities), -factor(name), -1 - position, name, None))
        for position, job_id in enumerate(self._kept):
            heap.append((-books.jobs[job_id].spec.priority, _KEPT_TURN, position, books.jobs[job_id], None))
        heapify(heap)
        overdue = seniority.overdue(books.ready, self._policy, self.now)
        self._offer_overdue(overdue)
        while heap and not self._spent():
            level, standing, key, item, lane = heappop(heap)
            if isinstance(item, str):
                self._offer_user(item, -level, standing)
                continue
            if item.id not in self._seen and (standing != _OVERDUE or self._seeking):
                self._seen.add(item.id)
                self._consider(item)
                if standing == _OVERDUE:
                    self._out_of_turn.append(item.id)
            if standing == _OVERDUE:
                self._offer_overdue(overdue)
            elif lane is not None:
                self._offer(lane, key, -level, standing)

    def _offer_user(self, user: str, priority: int, standing: float) -> None:
        # Most lanes are too wide for what is free or for their user's quota, and are dismissed here at little cost.
        usable = max(len(self._without_victims(priority).open), self._seeking and len(self._emptied(priority).open))
        widest = min(usable, self._books.ledger.gpus_left((Scope.USER, user), self.planned))
        for shape, lane in self._books.ready.users[user].lanes.items():
            if shape.gpus <= widest:
                self._offer(lane, -1, priority, standing)

    def _offer_overdue(self, overdue: Iterator[tuple[Job, Shape]]) -> None:
        """Lines up the next job that may start, or hold, out of turn."""
        in_use = sum(len(tenant.gpus) for tenant in self.room.tenants if tenant.job.id in self._out_of_turn)
        if self._seeking and seniority.is_allowed(self.turns, in_use, len(self._books.machine.gpus), self.now):
            for job, shape in overdue:
                if not self._books.ledger.blocks(shape, self.planned) and self._could_hold(job):
                    heappush(self._heap, (-job.spec.priority, _OVERDUE, job.id, job, None))
                    return

    def _could_hold(self, job: Job) -> bool:
        return not isinstance(self._emptied(job.spec.priority).place(*demand_of(job.spec, self._policy)), Lack)

    def _offer(self, lane: Lane, after: int, priority: int, standing: float) -> None:
        """Lines up the lane's next job that could start, preempt or hold. None has more than `priority`."""
        shape = lane.shape
        seeking = self._seeking and shape not in self._cannot_hold
        kind = (*shape[_GPUS_ON:], seeking, priority if self._can_preempt else 0)
        bounds = self._bounds.get(kind)
        if bounds is None:
            bounds = self._bounds[kind] = self._bounds_for(shape, priority, seeking)
        if self.hold is not None and not self._withheld and not self._books.ledger.blocks(shape, self.planned):
            # With no GPU idle for it, the hold may still be keeping memory from a job.
            unheld = lane.first(after, Bounds(self.room.most_memory(shape), -1, 0))
            self._withheld = unheld is not None and self.lack(*demand_of(unheld[1].spec, self._policy)) is Lack.HOLD
        if not lane.may_hold(bounds) or self._books.ledger.blocks(shape, self.planned):
            return

        def matters(size: Size) -> bool:
            if not isinstance(self._place(self._without_victims(priority), shape, size), Lack):
                return True
            return seeking and not isinstance(self._emptied(priority).place(shape, size), Lack)

        # The first job within the bounds usually fits, and is tested at its turn anyway.
        if found := lane.first(after, bounds, None if after < 0 else matters):
            heappush(self._heap, (-priority_of(found[0]), standing, found[0], found[1], lane))

    def _bounds_for(self, shape: Shape, priority: int, seeking: bool) -> Bounds:
        room = self._without_victims(priority)
        if self.hold is None:
            return Bounds(
                max(room.most_memory(shape), self._emptied(priority).most_memory(shape) if seeking else -1), -1, 0
            )
        return self.hold.bounds(room, shape)

    def _place(self, room: Room, shape: Shape, size: Size) -> Placement:
        placement = room.place(shape, size)
        hold = self.hold
        if hold is None or isinstance(placement, Lack):
            return placement
        if not self.quota_is_held(shape):
            beside = hold.place_beside(room, shape, size)
            if not isinstance(beside, Lack):
                return beside
            if shape.preemptible or hold.ends_in_time(shape, size):
                return placement
        self._withheld = True
        return Lack.HOLD

    def _consider(self, job: Job) -> None:
        shape, size = demand_of(job.spec, self._policy)
        if self._books.ledger.blocks(shape, self.planned):
            self._kept.pop(job.id, None)
            return
        placement = self._place(self.room, shape, size)
        if not isinstance(placement, Lack):
            self._start(job, shape, size, placement)
        elif not (self._can_preempt and self._claim(job, shape, size)) and self._seeking:
            self._try_to_hold(job, shape, placement)

    def _start(self, job: Job, shape: Shape, size: Size, gpus: tuple[int, ...]) -> None:
        hold, fills_for = self.hold, None
        if hold is not None and shape.preemptible and isinstance(hold.place_beside(self.room, shape, size), Lack):
            fills_for, self._withheld = hold.job.id, True
        self.starts.append(Start(job, gpus, fills_for))
        self._move_in(tenant_of(job, self._policy, gpus, self.now), stays=fills_for is None)

    def _claim(self, job: Job, shape: Shape, size: Size) -> bool:
        def place(gone: set[int]) -> Placement:
            staying = (tenant for tenant in self.room.tenants if tenant.job.id not in gone)
            return self._place(Room(self.room.site, staying, self.now), shape, size)

        candidates = [
            tenant
            for tenant in self.room.tenants
            if tenant.job.id not in self._leaving and preemption.gives_way(tenant, job.spec.priority, job.id)
        ]
        victims = preemption.choose_victims(candidates, lambda gone: not isinstance(place(self._leaving | gone), Lack))
        if victims is None:
            return False
        self.victims += (victim.job for victim in victims)
        self._leaving.update(victim.job.id for victim in victims)
        gpus = place(self._leaving)
        assert not isinstance(gpus, Lack)
        self.claims[job.id] = gpus
        self._move_in(tenant_of(job, self._policy, gpus, self.now), stays=True)
        return True

    def _move_in(self, tenant: Tenant, stays: bool) -> None:
        self.room.add(tenant)
        self._rooms.clear()
        self._bounds.clear()
        self.planned.count(tenant.job, 1, running=True)
        if self.hold is not None:
            self._with_hold.count(tenant.job, 1, running=True)
            if stays:
                self.hold.admit(tenant)

    def _try_to_hold(self, job: Job, shape: Shape, lack: Lack) -> None:
        # Any job without a GPU that ends frees a slot, so a slot is waited for in place only by one that has a turn.
        if lack in (Lack.GPUS, Lack.MEMORY) or (lack is Lack.CPU_SLOT and job.id in self._kept):
            self.hold = backfill.plan_hold(job, self.room, only_if_known=self.lapsed)
        if self.hold is None:
            self._kept.pop(job.id, None)
            if self._could_hold(job):  # but for a reservation, which would stop the rest of its lane too
                self._cannot_hold.add(shape)
            return
        self._seeking = False
        self._bounds.clear()
        self._withheld = any(index in self.room.open for index in self.hold.gpus)
        self._with_hold = self.planned.copy()
        self._with_hold.count(job, 1, running=True)

    def _without_victims(self, priority: int) -> Room:
        if not self._can_preempt:
            return self.room
        if (priority, None) not in self._rooms:
            staying = (t for t in self._staying(priority) if t.job.id not in self._leaving)
            self._rooms[priority, None] = Room(self.room.site, staying, self.now)
        return self._rooms[priority, None]

    def _emptied(self, priority: int) -> Room:
        """The most that waiting can bring: an empty machine or, during a lapse, one with the endless jobs."""
        if (priority, True) not in self._rooms:
            staying = [tenant for tenant in self._staying(priority) if tenant.end == inf] if self.lapsed else []
            self._rooms[priority, True] = Room(self.room.site, staying, self.now)
        return self._rooms[priority, True]

    def _staying(self, priority: int) -> list[Tenant]:
        return [tenant for tenant in self.room.tenants if not preemption.gives_way(tenant, priority)]

    def _note_turns(self) -> None:
        lapses, hold = self.turns.lapses, self.hold
        for start in self.starts:
            if self._kept.pop(start.job.id, None):
                lapses = 0
        kept = {job_id: Turn(job_id) for job_id in self._kept}
        if hold is not None and (self._withheld or hold.job.id in kept):
            earlier = self._kept.get(hold.job.id, Turn(hold.job.id)).unknown_since
            since = None if hold.start is not None else self.now if earlier is None else earlier
            kept[hold.job.id] = Turn(hold.job.id, since)
        current = {*kept, *(tenant.job.id for tenant in self.room.tenants)} if self._out_of_turn else ()
        out_of_turn = tuple(job_id for job_id in dict.fromkeys(self._out_of_turn) if job_id in current)
        self.turns = structs.replace(self.turns, kept=tuple(kept.values()), lapses=lapses, out_of_turn=out_of_turn)
