"""What one pass decides, job by job: who starts, who gives way, and for whom resources are held.

Each job that is considered starts if it fits, else takes the place of preemptible jobs if that makes it fit, else may
become the one held job. A plan only reads the queue state; `dispatch` applies it.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from msgspec import structs

from gflow.model.job import Job
from gflow.model.rules import Turn
from gflow.scheduler.policy import backfill, preemption
from gflow.scheduler.policy.backfill import BackfillReservation
from gflow.scheduler.policy.capacity import Capacity, PendingReason, Placement
from gflow.scheduler.policy.demand import Allocation, Bounds, Shape, Size, allocation_of, demand_of
from gflow.scheduler.policy.inventory import Inventory
from gflow.scheduler.policy.quotas import JobCounts
from gflow.scheduler.policy.ready import Kind
from gflow.scheduler.state import QueueState


class Start(NamedTuple):
    job: Job
    gpus: tuple[int, ...]
    fills_for: int | None


class Plan:
    def __init__(self, queue: QueueState, now: float) -> None:
        self._queue, self._policy, self.now = queue, queue.policy, now
        self.starts: list[Start] = []
        self.victims: list[Job] = []
        self.claims: dict[int, tuple[int, ...]] = {}
        """Jobs that start as soon as preempted ones are gone, and the GPUs put aside for them."""
        self.reserved: BackfillReservation | None = None
        self.turns = backfill.after_lapse(queue.turns, queue.policy, now)
        self.lapsed = now < self.turns.lapsed_until
        self.capacity = Capacity(
            Inventory(queue, now), (backfill.as_expected(t, now) for t in queue.allocations.values()), now
        )
        self.planned = JobCounts()

        self.kept = {turn.job: turn for turn in self.turns.kept if turn.job in queue.ready}
        self.out_of_turn = list(self.turns.out_of_turn)
        self.seen: set[int] = set()
        self.out_of_quota: set[Shape] = set()
        self.seeking = queue.policy.queue == "backfill"
        """The held job is still to be found."""
        self.can_preempt = any(allocation.shape.preemptible for allocation in queue.allocations.values())
        self.changes = 0

        self._with_hold = self.planned
        self._leaving = {job_id for job_id, allocation in queue.allocations.items() if allocation.job.stop}
        self._withheld = False
        self._cannot_hold: set[Shape] = set()
        # These are valid until the capacity or the backfill reservation changes.
        self._reliefs: dict[int, JobCounts] = {}
        self._rooms: dict[tuple[int, bool], Capacity] = {}
        self._bounds: dict[tuple[Kind, int], Bounds] = {}

    # Questions.

    def reason(self, shape: Shape, size: Size) -> PendingReason | None:
        """What keeps a job that this pass left waiting from starting."""
        if self._queue.starts_nothing:
            return PendingReason.DRAIN
        placement = self._place(self.capacity, shape, size)
        quota_tracker = self._queue.quota_tracker
        if placement is not PendingReason.MEMORY and quota_tracker.group_is_full(shape, self.planned):
            return PendingReason.GROUP
        if placement is not PendingReason.MEMORY and quota_tracker.quota_in_the_way(shape, self.planned):
            return PendingReason.QUOTA
        return placement if isinstance(placement, PendingReason) else None

    def quota_is_held(self, shape: Shape) -> bool:
        """What the held job needs of a quota or a group limit is held for it too."""
        return self._queue.quota_tracker.blocks(shape, self._with_hold)

    def bounds_for(self, kind: Kind, priority: int) -> Bounds:
        """The sizes with which a job of at most this priority could start, preempt or hold."""
        key = (kind, priority if self.can_preempt else 0)
        if key not in self._bounds:
            capacity, shape = self._without_victims(priority), kind.shape
            if self.reserved is not None:
                self._bounds[key] = self.reserved.bounds(capacity, shape)
            else:
                holding = self._emptied(priority).most_memory(shape) if self.seeking else -1
                self._bounds[key] = Bounds(max(capacity.most_memory(shape), holding), -1, 0)
        return self._bounds[key]

    def is_blocked(self, shape: Shape, priority: int) -> bool:
        """By a quota or a group limit, even if all who would give way to this priority did."""
        return self._queue.quota_tracker.blocks(shape, self._relieved(priority))

    def matters(self, shape: Shape, priority: int, size: Size) -> bool:
        """Whether a job of at most this priority could start, preempt or hold."""
        if not isinstance(self._place(self._without_victims(priority), shape, size), PendingReason):
            return True
        may_hold = self.seeking and shape not in self._cannot_hold
        return may_hold and not isinstance(self._emptied(priority).place(shape, size), PendingReason)

    def could_hold(self, job: Job) -> bool:
        return not isinstance(self._emptied(job.spec.priority).place(*demand_of(job.spec, self._policy)), PendingReason)

    # Decisions.

    def consider(self, job: Job) -> None:
        if job.id in self.seen:
            return
        self.seen.add(job.id)
        shape, size = demand_of(job.spec, self._policy)
        is_over_quota = self._queue.quota_tracker.blocks(shape, self.planned)
        placement = PendingReason.QUOTA if is_over_quota else self._place(self.capacity, shape, size)
        if not isinstance(placement, PendingReason):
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
        queue = self._queue
        if not queue.ready.children:
            return
        busy = {allocation.job.spec.parent for allocation in self.capacity.allocations}
        for parent in [
            t for t in queue.allocations.values() if t.job.id in queue.ready.children and t.job.id not in busy
        ]:
            child = next(iter(queue.ready.children[parent.job.id].values()))
            shape, size = demand_of(child.spec, self._policy)
            capacity = Capacity(self.capacity.inventory, self.capacity.allocations, self.now)
            if not parent.gpus:
                capacity.cpu_slots = 1  # the parent's own
            passes = self.reserved is not None and self.reserved.waits_for(parent)
            placement = capacity.place(shape, size) if passes else self._place(capacity, shape, size)
            if not isinstance(placement, PendingReason) and not queue.quota_tracker.blocks(shape, self.planned):
                self._start(child, shape, size, placement)

    def note_turns(self) -> None:
        lapses, reserved = self.turns.lapses, self.reserved
        if reserved is not None and not self._withheld:
            self._withheld = any(map(self._is_withheld_from, self._queue.ready.kinds.values()))
        for start in self.starts:
            if self.kept.pop(start.job.id, None):
                lapses = 0
        kept = {job_id: Turn(job_id) for job_id in self.kept}
        if reserved is not None and self._withheld:
            earlier = self.kept.get(reserved.job.id, Turn(reserved.job.id)).unknown_since
            since = None if reserved.start is not None else self.now if earlier is None else earlier
            kept[reserved.job.id] = Turn(reserved.job.id, since)
        current = {*kept, *(allocation.job.id for allocation in self.capacity.allocations)} if self.out_of_turn else ()
        out_of_turn = tuple(job_id for job_id in dict.fromkeys(self.out_of_turn) if job_id in current)
        self.turns = structs.replace(self.turns, kept=tuple(kept.values()), lapses=lapses, out_of_turn=out_of_turn)

    def _place(self, capacity: Capacity, shape: Shape, size: Size) -> Placement:
        placement = capacity.place(shape, size)
        reserved = self.reserved
        if reserved is None or isinstance(placement, PendingReason):
            return placement
        beside = self._place_beside(reserved, capacity, shape, size)
        if not isinstance(beside, PendingReason):
            return beside
        if shape.preemptible or reserved.ends_in_time(shape, size):
            return placement
        self._withheld = True
        return PendingReason.BACKFILL

    def _place_beside(self, reserved: BackfillReservation, capacity: Capacity, shape: Shape, size: Size) -> Placement:
        return PendingReason.BACKFILL if self.quota_is_held(shape) else reserved.place_beside(capacity, shape, size)

    def _start(self, job: Job, shape: Shape, size: Size, gpus: tuple[int, ...]) -> None:
        reserved, fills_for = self.reserved, None
        if reserved is not None and isinstance(self._place_beside(reserved, self.capacity, shape, size), PendingReason):
            fills_for, self._withheld = reserved.job.id, True
        self.starts.append(Start(job, gpus, fills_for))
        self._move_in(allocation_of(job, self._policy, gpus, self.now), stays=fills_for is None)

    def _claim(self, job: Job, shape: Shape, size: Size) -> bool:
        def place(gone: set[int]) -> Placement:
            if self._queue.quota_tracker.blocks(
                shape, self._planned_less(t for t in self.capacity.allocations if t.job.id in gone)
            ):
                return PendingReason.QUOTA
            staying = (allocation for allocation in self.capacity.allocations if allocation.job.id not in gone)
            return self._place(Capacity(self.capacity.inventory, staying, self.now), shape, size)

        priority, as_held = job.spec.priority, job.id if self.seeking or job.id in self.kept else None
        candidates = [
            allocation
            for allocation in self.capacity.allocations
            if allocation.job.id not in self._leaving and preemption.gives_way(allocation, priority, as_held)
        ]
        victims = preemption.choose_victims(
            candidates, lambda gone: not isinstance(place(self._leaving | gone), PendingReason)
        )
        if victims is None:
            return False
        if any(victim.job.spec.priority >= priority for victim in victims):  # or they might come back ahead of it
            self.kept.setdefault(job.id, Turn(job.id))
        self.victims += (victim.job for victim in victims)
        self._leaving.update(victim.job.id for victim in victims)
        gpus = place(self._leaving)
        assert not isinstance(gpus, PendingReason)
        self.claims[job.id] = gpus
        self._move_in(allocation_of(job, self._policy, gpus, self.now), stays=True)
        return True

    def _move_in(self, allocation: Allocation, stays: bool) -> None:
        self.capacity.add(allocation)
        self.planned.count(allocation.job, 1, running=True)
        if self.reserved is not None and stays:
            self._with_hold.count(allocation.job, 1, running=True)
            self.reserved.admit(allocation)
        self._changed()

    def _try_to_hold(self, job: Job, shape: Shape, reason: PendingReason) -> None:
        not_before = self._earliest_hold(job, shape, reason)
        if not_before is not None:
            self.reserved = backfill.plan_reservation(job, self.capacity, self.lapsed, not_before)
        if self.reserved is None:
            self.kept.pop(job.id, None)
            if self.could_hold(job):  # but for a reservation or a slot, which would stop the rest of its lane too
                self._cannot_hold.add(shape)
            return
        self.seeking = False
        self._with_hold = self.planned.copy()
        self._with_hold.count(job, 1, running=True)
        self._withheld = job.id in self.kept or any(index in self.capacity.open for index in self.reserved.gpus)
        self._changed()

    def _earliest_hold(self, job: Job, shape: Shape, reason: PendingReason) -> float | None:
        """None if what the job lacks is no reason to hold anything."""
        if reason is PendingReason.QUOTA:  # only for the part that it lent to jobs that fill in
            fillers = [allocation for allocation in self.capacity.allocations if allocation.job.fills_for == job.id]
            if job.id not in self.kept or self._queue.quota_tracker.blocks(shape, self._planned_less(fillers)):
                return None
            return max((allocation.end for allocation in fillers if not allocation.shape.preemptible), default=self.now)
        # Any job without a GPU that ends frees a slot, so a slot is waited for in place only by one that has a turn.
        return None if reason is PendingReason.CPU_SLOT and job.id not in self.kept else self.now

    def _is_withheld_from(self, kind: Kind) -> bool:
        """With no GPU idle for it, the hold may still be keeping memory or quota from a job."""
        unheld = Bounds(self.capacity.most_memory(kind.shape), -1, 0)
        if unheld.memory_mb < 0:
            return False
        lanes = (lane for lane in kind.lanes.values() if unheld.admit(lane.floor))
        heads = (
            lane.first(-1, unheld) for lane in lanes if not self._queue.quota_tracker.blocks(lane.shape, self.planned)
        )
        waiting = (head[1] for head in heads if head and head[1].id not in self.seen)
        return any(self.reason(*demand_of(job.spec, self._policy)) is PendingReason.BACKFILL for job in waiting)

    def _changed(self) -> None:
        self.changes += 1
        self._reliefs.clear()
        self._rooms.clear()
        self._bounds.clear()

    # What might be.

    def _without_victims(self, priority: int) -> Capacity:
        if not self.can_preempt:
            return self.capacity
        if (priority, False) not in self._rooms:
            staying = (allocation for allocation in self._staying(priority) if allocation.job.id not in self._leaving)
            self._rooms[priority, False] = Capacity(self.capacity.inventory, staying, self.now)
        return self._rooms[priority, False]

    def _emptied(self, priority: int) -> Capacity:
        """The most that waiting can bring: an empty machine or, during a lapse, one with the endless jobs."""
        if (priority, True) not in self._rooms:
            staying = (
                [allocation for allocation in self._staying(priority) if allocation.end == inf] if self.lapsed else []
            )
            self._rooms[priority, True] = Capacity(self.capacity.inventory, staying, self.now)
        return self._rooms[priority, True]

    def _relieved(self, priority: int) -> JobCounts:
        """The planned use of quotas, less that of the jobs that would give way."""
        if self.can_preempt and priority not in self._reliefs:
            staying = {allocation.job.id for allocation in self._without_victims(priority).allocations}
            self._reliefs[priority] = self._planned_less(
                t for t in self.capacity.allocations if t.job.id not in staying
            )
        return self._reliefs.get(priority, self.planned)

    def _planned_less(self, allocations: Iterable[Allocation]) -> JobCounts:
        tally = self.planned.copy()
        for allocation in allocations:
            tally.count(allocation.job, -1, running=True)
        return tally

    def _staying(self, priority: int) -> list[Allocation]:
        return [
            allocation for allocation in self.capacity.allocations if not preemption.gives_way(allocation, priority)
        ]
