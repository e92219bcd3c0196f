"""One scheduling pass. It reads the books and proposes; `dispatch` applies what it proposes.

Jobs are taken in order. Each starts if it fits, else takes the place of preemptible jobs if that makes it fit, else may
become the one job for which resources are held. The order is unfolded lazily from one heap: a kind of request opens
into its lanes only if something of that kind could matter, and a lane is searched only when its head comes up. So the
cost follows the number of lanes and of starts, and not that of waiting jobs.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec import structs

from gflow.model.job import Job
from gflow.model.limits import MAX_ID
from gflow.model.rules import Turn
from gflow.scheduler import backfill, preemption, seniority
from gflow.scheduler.backfill import Hold
from gflow.scheduler.books import Books
from gflow.scheduler.demand import Bounds, Shape, Size, Tenant, demand_of, tenant_of
from gflow.scheduler.lane import Lane
from gflow.scheduler.ledger import Tally
from gflow.scheduler.ready import Factor, Kind, level_of
from gflow.scheduler.room import Lack, Placement, Room
from gflow.scheduler.site import Site

# Within a priority, these come in this order before every fair-share standing, which is from -1 to 0.
_KEPT_TURN, _OVERDUE, _UNOPENED = -4.0, -3.0, -2.0


class Start(NamedTuple):
    job: Job
    gpus: tuple[int, ...]
    fills_for: int | None


_Entry = tuple[int, float, int, Kind | None, Lane | None, Job | None]
"""A level, standing and key before which nothing of the kind, or of its lane, comes. With a job, they are its own."""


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
        self._withheld = False
        self._out_of_turn = list(self.turns.out_of_turn)
        self._seen: set[int] = set()
        self._cannot_hold: set[Shape] = set()
        self._heap: list[_Entry] = []
        self._factor: Factor | None = None
        # These two hold until the room or the hold changes.
        self._rooms: dict[tuple[int, bool], Room] = {}
        self._bounds: dict[tuple[Kind, int], Bounds] = {}
        if books.ready and not books.controls.draining and (find_hold or self._kept or self._anything_is_free()):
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

    # The order.

    def _anything_is_free(self) -> bool:
        room, kinds = self.room, self._books.ready.kinds.values()
        return self._can_preempt or any(room.open if kind.shape.gpus else room.cpu_slots > 0 for kind in kinds)

    def _run(self) -> None:
        books = self._books
        for position, kind in enumerate(books.ready.kinds.values()):
            self._heap.append((-max(kind.priorities), _UNOPENED, position, kind, None, None))
        for position, job in enumerate(books.jobs[job_id] for job_id in self._kept):
            self._heap.append((-job.spec.priority, _KEPT_TURN, position, None, None, job))
        heapify(self._heap)
        overdue = seniority.overdue(books.ready, self._policy, self.now)
        self._offer_overdue(overdue)
        while self._heap:
            level, standing, key, of_kind, lane, found = heappop(self._heap)
            if of_kind is None:
                assert found is not None
                self._take_out_of_order(found, overdue if standing == _OVERDUE else None)
            elif lane is None:
                self._open(of_kind, -level)
            else:
                self._advance(of_kind, lane, (level, standing, key), found)
        if self.hold is not None and not self._withheld:
            self._withheld = any(map(self._is_withheld_from, books.ready.kinds.values()))

    def _open(self, kind: Kind, priority: int) -> None:
        any_length_mb, brief_mb, brief_limit = self._bounds_for(kind, priority)
        if max(any_length_mb, brief_mb) < 0:
            return
        factor = self._factor = self._factor or self._books.factors(self.now)
        self._heap += [
            (level_of(lane.head), -factor(shape.user), lane.head, kind, lane, None)
            for shape, lane in kind.lanes.items()
            if (floor := lane.floor)[0] <= any_length_mb or (floor[2] <= brief_limit and floor[0] <= brief_mb)
        ]
        heapify(self._heap)

    def _advance(self, kind: Kind, lane: Lane, place: tuple[int, float, int], job: Job | None) -> None:
        """Considers the lane's job whose turn it is, or else finds the next one that could start, preempt or hold."""
        shape, (level, standing, key) = lane.shape, place
        bounds = self._bounds_for(kind, -level)
        if not bounds.admit(lane.floor) or self._books.ledger.blocks(shape, self.planned):
            return
        if job is not None:
            self._consider(job)
            heappush(self._heap, (level, standing, key, kind, lane, None))
            return

        def matters(size: Size) -> bool:
            if not isinstance(self._place(self._without_victims(-level), shape, size), Lack):
                return True
            may_hold = self._seeking and shape not in self._cannot_hold
            return may_hold and not isinstance(self._emptied(-level).place(shape, size), Lack)

        # The first job within the bounds usually fits, and is tested at its turn anyway.
        is_first = key == lane.head and (key & MAX_ID) not in self._seen
        if found := lane.first(key - 1, bounds) if is_first else lane.first(key, bounds, matters):
            heappush(self._heap, (level_of(found[0]), standing, found[0], kind, lane, found[1]))

    def _take_out_of_order(self, job: Job, overdue: Iterator[tuple[Job, Shape]] | None) -> None:
        if overdue is None:
            self._consider(job)
        elif self._seeking:
            if job.id not in self._seen:
                self._out_of_turn.append(job.id)
            self._consider(job)
            self._offer_overdue(overdue)

    def _offer_overdue(self, overdue: Iterator[tuple[Job, Shape]]) -> None:
        in_use = sum(len(tenant.gpus) for tenant in self.room.tenants if tenant.job.id in self._out_of_turn)
        if self._seeking and seniority.is_allowed(self.turns, in_use, len(self._books.machine.gpus), self.now):
            for job, shape in overdue:
                if not self._books.ledger.blocks(shape, self.planned) and self._could_hold(job):
                    heappush(self._heap, (-job.spec.priority, _OVERDUE, job.id, None, None, job))
                    return

    def _bounds_for(self, kind: Kind, priority: int) -> Bounds:
        """The sizes with which a job of at most this priority could start, preempt or hold."""
        key = (kind, priority if self._can_preempt else 0)
        if key not in self._bounds:
            room, shape = self._without_victims(priority), kind.shape
            if self.hold is not None:
                self._bounds[key] = self.hold.bounds(room, shape)
            else:
                holding = self._emptied(priority).most_memory(shape) if self._seeking else -1
                self._bounds[key] = Bounds(max(room.most_memory(shape), holding), -1, 0)
        return self._bounds[key]

    def _is_withheld_from(self, kind: Kind) -> bool:
        """With no GPU idle for it, the hold may still be keeping memory or quota from a job."""
        unheld = Bounds(self.room.most_memory(kind.shape), -1, 0)
        if unheld.memory_mb < 0:
            return False
        lanes = (lane for lane in kind.lanes.values() if unheld.admit(lane.floor))
        heads = (lane.first(-1, unheld) for lane in lanes if not self._books.ledger.blocks(lane.shape, self.planned))
        waiting = (head[1] for head in heads if head and head[1].id not in self._seen)
        return any(self.lack(*demand_of(job.spec, self._policy)) is Lack.HOLD for job in waiting)

    def _changed(self) -> None:
        """Forgets what was worked out from the room, and drops the lanes of kinds that no longer matter."""
        self._rooms.clear()
        self._bounds.clear()
        if self._factor is None:  # no kind has been opened
            return
        kinds = self._books.ready.kinds.values()
        spent = {kind for kind in kinds if max(self._bounds_for(kind, max(kind.priorities))[:2]) < 0}
        self._heap = [entry for entry in self._heap if entry[4] is None or entry[3] not in spent]
        heapify(self._heap)

    # One job.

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
        if job.id in self._seen:
            return
        self._seen.add(job.id)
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
        self.planned.count(tenant.job, 1, running=True)
        if self.hold is not None:
            self._with_hold.count(tenant.job, 1, running=True)
            if stays:
                self.hold.admit(tenant)
        self._changed()

    def _try_to_hold(self, job: Job, shape: Shape, lack: Lack) -> None:
        # Any job without a GPU that ends frees a slot, so a slot is waited for in place only by one that has a turn.
        if lack in (Lack.GPUS, Lack.MEMORY) or (lack is Lack.CPU_SLOT and job.id in self._kept):
            self.hold = backfill.plan_hold(job, self.room, only_if_known=self.lapsed)
        if self.hold is None:
            self._kept.pop(job.id, None)
            if self._could_hold(job):  # but for a reservation or a slot, which would stop the rest of its lane too
                self._cannot_hold.add(shape)
            return
        self._seeking = False
        self._with_hold = self.planned.copy()
        self._with_hold.count(job, 1, running=True)
        self._withheld = job.id in self._kept or any(index in self.room.open for index in self.hold.gpus)
        self._changed()

    def _could_hold(self, job: Job) -> bool:
        return not isinstance(self._emptied(job.spec.priority).place(*demand_of(job.spec, self._policy)), Lack)

    # Rooms that might be.

    def _without_victims(self, priority: int) -> Room:
        if not self._can_preempt:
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

    def _staying(self, priority: int) -> list[Tenant]:
        return [tenant for tenant in self.room.tenants if not preemption.gives_way(tenant, priority)]

    def _note_turns(self) -> None:
        lapses, hold = self.turns.lapses, self.hold
        for start in self.starts:
            if self._kept.pop(start.job.id, None):
                lapses = 0
        kept = {job_id: Turn(job_id) for job_id in self._kept}
        if hold is not None and self._withheld:
            earlier = self._kept.get(hold.job.id, Turn(hold.job.id)).unknown_since
            since = None if hold.start is not None else self.now if earlier is None else earlier
            kept[hold.job.id] = Turn(hold.job.id, since)
        current = {*kept, *(tenant.job.id for tenant in self.room.tenants)} if self._out_of_turn else ()
        out_of_turn = tuple(job_id for job_id in dict.fromkeys(self._out_of_turn) if job_id in current)
        self.turns = structs.replace(self.turns, kept=tuple(kept.values()), lapses=lapses, out_of_turn=out_of_turn)
