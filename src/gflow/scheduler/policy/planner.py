"""One scheduling pass: it shows a plan the waiting jobs that could matter to it, in order.

The order is unfolded lazily from one heap. A kind of request opens into its lanes only if something of that kind could
matter, and a lane is searched only when its head comes up. So the cost follows the number of lanes and of starts, and
not that of waiting jobs.
"""

from functools import partial
from heapq import heapify, heappop, heappush

from gflow.model.job import Job
from gflow.model.limits import MAX_ID
from gflow.scheduler.policy import seniority
from gflow.scheduler.policy.demand import Size
from gflow.scheduler.policy.lane import JobLane
from gflow.scheduler.policy.plan import Plan
from gflow.scheduler.policy.ready import Factor, Kind, level_of
from gflow.scheduler.state import QueueState

# Within a priority, these come in this order before every fair-share standing, which is from -1 to 0.
_KEPT_TURN, _OVERDUE, _UNOPENED = -4.0, -3.0, -2.0

_Entry = tuple[int, float, int, Kind | None, JobLane | None, Job | None]
"""A level, standing and key before which nothing of the kind, or of its lane, comes. With a job, they are its own."""


def make_plan(queue: QueueState, now: float, find_reservation: bool = False) -> Plan:
    """With `find_reservation`, it names the job that backfill reserves for even when nothing is free to reserve."""
    plan = Plan(queue, now)
    if queue.ready and not queue.starts_nothing:
        capacity, kinds = plan.capacity, queue.ready.kinds.values()
        has_room = any(capacity.open if kind.shape.gpus else capacity.cpu_slots > 0 for kind in kinds)
        if has_room or plan.can_preempt or plan.kept or find_reservation:
            _Walk(queue, plan).run()
        plan.start_children()
    plan.note_turns()
    return plan


class _Walk:
    def __init__(self, queue: QueueState, plan: Plan) -> None:
        self._queue, self._plan = queue, plan
        self._heap: list[_Entry] = []
        self._factor: Factor | None = None
        self._overdue = seniority.overdue(queue.ready, queue.policy, plan.now)

    def run(self) -> None:
        queue, plan = self._queue, self._plan
        for position, kind in enumerate(queue.ready.kinds.values()):
            self._heap.append((-max(kind.priorities), _UNOPENED, position, kind, None, None))
        for position, job in enumerate(queue.jobs[job_id] for job_id in plan.kept):
            self._heap.append((-job.spec.priority, _KEPT_TURN, position, None, None, job))
        heapify(self._heap)
        self._offer_overdue()
        while self._heap:
            level, standing, key, of_kind, lane, found = heappop(self._heap)
            changes = plan.changes
            if of_kind is None:
                assert found is not None
                self._take_out_of_order(found, is_overdue=standing == _OVERDUE)
            elif lane is None:
                self._open(of_kind, -level)
            else:
                self._advance(of_kind, lane, (level, standing, key), found)
            if plan.changes != changes and self._factor is not None:
                self._drop_spent_kinds()

    def _open(self, kind: Kind, priority: int) -> None:
        bounds = self._plan.bounds_for(kind, priority)
        if not bounds.admit(Size(0, 0, 0)):
            return
        factor = self._factor = self._factor or self._queue.factors(self._plan.now)
        self._heap += [
            (level_of(lane.head), -factor(shape.user), lane.head, kind, lane, None)
            for shape, lane in kind.lanes.items()
            if bounds.admit(lane.floor)
        ]
        heapify(self._heap)

    def _advance(self, kind: Kind, lane: JobLane, place: tuple[int, float, int], job: Job | None) -> None:
        """Considers the lane's job whose turn it is, or else finds the next one that matters."""
        plan, shape, (level, standing, key) = self._plan, lane.shape, place
        bounds = plan.bounds_for(kind, -level)
        if not bounds.admit(lane.floor) or plan.is_blocked(shape, -level):
            return
        if job is not None:
            plan.consider(job)
            if shape not in plan.out_of_quota:
                heappush(self._heap, (level, standing, key, kind, lane, None))
            return
        if key == lane.head and (key & MAX_ID) not in plan.seen:
            found = lane.first(key - 1, bounds)  # this one usually fits, and is tested at its turn anyway
        else:
            found = lane.first(key, bounds, partial(plan.matters, shape, -level))
        if found:
            heappush(self._heap, (level_of(found[0]), standing, found[0], kind, lane, found[1]))

    def _take_out_of_order(self, job: Job, is_overdue: bool) -> None:
        plan = self._plan
        if not is_overdue:
            plan.consider(job)
        elif plan.seeking:
            if job.id not in plan.seen:
                plan.out_of_turn.append(job.id)
            plan.consider(job)
            self._offer_overdue()

    def _offer_overdue(self) -> None:
        queue, plan = self._queue, self._plan
        in_use = sum(
            len(allocation.gpus) for allocation in plan.capacity.allocations if allocation.job.id in plan.out_of_turn
        )
        if plan.seeking and seniority.is_allowed(plan.turns, in_use, len(queue.machine.gpus), plan.now):
            for job, shape in self._overdue:
                if not queue.quota_tracker.blocks(shape, plan.planned) and plan.could_hold(job):
                    heappush(self._heap, (-job.spec.priority, _OVERDUE, job.id, None, None, job))
                    return

    def _drop_spent_kinds(self) -> None:
        kinds = self._queue.ready.kinds.values()
        spent = {kind for kind in kinds if max(self._plan.bounds_for(kind, max(kind.priorities))[:2]) < 0}
        self._heap = [entry for entry in self._heap if entry[4] is None or entry[3] not in spent]
        heapify(self._heap)
