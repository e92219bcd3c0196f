"""Jobs that wait for resources alone, and their order.

The order is priority, then the user's fair share, then the time bonus, then the id. All but the share is
fixed while a job waits, and is packed into one integer key.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heappop, heappush, merge

from gflow.model.job import Job, Spec
from gflow.model.limits import MAX_ID
from gflow.model.rules import Policy
from gflow.scheduler.policy.demand import Shape, Size, demand_of
from gflow.scheduler.policy.lane import JobLane

_PRIORITY_SHIFT = 48
_DAY = 86400

Factor = Callable[[str], float]


def _rank(spec: Spec) -> int:
    limit = spec.time_limit
    bonus = 100 if limit is None else 200 + int(100 * (1 - min(limit / _DAY, 1)))
    return (255 - spec.priority) << _PRIORITY_SHIFT | (300 - bonus) << 32


def key_of(job: Job) -> int:
    return _rank(job.spec) | job.id


def level_of(key: int) -> int:
    """Minus the priority, so that the highest sorts first."""
    return (key >> _PRIORITY_SHIFT) - 255


def _age_key(job: Job) -> int:
    return (255 - job.spec.priority) << _PRIORITY_SHIFT | job.id


class Kind:
    """The lanes, of any users, that ask the same of the machine."""

    __slots__ = ("lanes", "priorities", "shape")

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        """That of one of its lanes."""
        self.lanes: dict[Shape, JobLane] = {}
        self.priorities: Counter[int] = Counter()


class ReadyQueue:
    def __init__(self, policy: Policy, jobs: dict[int, Job]) -> None:
        self._policy, self._jobs = policy, jobs
        self._lane_of: dict[int, JobLane] = {}
        self._last: tuple[Spec, Shape, Size, int] | None = None
        self.kinds: dict[tuple[object, ...], Kind] = {}
        self.children: dict[int, dict[int, Job]] = {}
        """By the job that submitted them."""
        self._ages: dict[JobLane, list[int]] = {}
        """For each lane that asks for GPUs, a heap of its jobs by priority and then by id alone."""
        self._seniors: list[int] = []
        """The tops of those heaps, sorted."""

    def __len__(self) -> int:
        return len(self._lane_of)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._lane_of

    def add(self, job: Job) -> None:
        spec = job.spec
        if self._last is None or self._last[0] is not spec:  # a sweep's tasks come in a row
            self._last = (spec, *demand_of(spec, self._policy), _rank(spec))
        _, shape, size, rank = self._last
        kind = self.kinds.get(shape.request)
        if kind is None:
            kind = self.kinds[shape.request] = Kind(shape)
        lane = kind.lanes.get(shape)
        if lane is None:
            lane = kind.lanes[shape] = JobLane(shape, size)
        lane.add(rank | job.id, job, size)
        kind.priorities[spec.priority] += 1
        self._lane_of[job.id] = lane
        if spec.parent is not None:
            self.children.setdefault(spec.parent, {})[job.id] = job
        if spec.gpus:
            ages = self._ages.setdefault(lane, [])
            senior = ages[0] if ages else None
            heappush(ages, _age_key(job))
            self._replace_senior(senior, ages[0])

    def discard(self, job: Job) -> None:
        lane = self._lane_of.pop(job.id, None)
        if lane is None:
            return
        spec = job.spec
        kind = self.kinds[lane.shape.request]
        lane.remove(key_of(job))
        if spec.parent is not None:
            del self.children[spec.parent][job.id]
            if not self.children[spec.parent]:
                del self.children[spec.parent]
        kind.priorities[spec.priority] -= 1
        if not kind.priorities[spec.priority]:
            del kind.priorities[spec.priority]
        if not len(lane):
            del kind.lanes[lane.shape]
        if not kind.lanes:
            del self.kinds[lane.shape.request]
        if spec.gpus:
            self._tidy_ages(lane)

    def _tidy_ages(self, lane: JobLane) -> None:
        """Jobs that have left stay in the heap until they come to its top, or outnumber the rest."""
        ages = self._ages[lane]
        senior = ages[0]
        if not len(lane):
            del self._ages[lane]
            self._replace_senior(senior, None)
            return
        if len(ages) > 2 * len(lane) + 16:
            ages[:] = sorted(_age_key(job) for _, job in lane)
        while self._lane_of.get(ages[0] & MAX_ID) is not lane or _age_key(self._jobs[ages[0] & MAX_ID]) != ages[0]:
            heappop(ages)
        self._replace_senior(senior, ages[0])

    def _replace_senior(self, old: int | None, new: int | None) -> None:
        if old is not None and old != new:
            del self._seniors[bisect_left(self._seniors, old)]
        if new is not None and old != new:
            insort(self._seniors, new)

    def seniors(self, submitted_before: float) -> Iterator[tuple[Job, Shape]]:
        """The oldest job of each lane that asks for GPUs, by priority and then by age."""
        at = 0
        while at < len(self._seniors):
            key = self._seniors[at]
            job = self._jobs[key & MAX_ID]
            if job.submitted_at <= submitted_before:
                yield job, self._lane_of[job.id].shape
                at += 1
            else:  # the rest of this priority is younger still
                at = bisect_left(self._seniors, (key | MAX_ID) + 1)

    def lanes(self) -> Iterator[JobLane]:
        for kind in self.kinds.values():
            yield from kind.lanes.values()

    def in_order(self, factor: Factor) -> Iterator[Job]:
        def entries(lane: JobLane) -> Iterator[tuple[int, float, int, Job]]:
            share = -factor(lane.shape.user)
            return ((key >> _PRIORITY_SHIFT, share, key, job) for key, job in lane)

        return (entry[3] for entry in merge(*map(entries, self.lanes())))

    def count_above(self, priority: int) -> int:
        return sum(n for kind in self.kinds.values() for other, n in kind.priorities.items() if other > priority)

    def count_ahead(self, job: Job, factor: Factor) -> int:
        key, share = key_of(job), factor(job.spec.user)
        level = key >> _PRIORITY_SHIFT
        ahead = 0
        for lane in self.lanes():
            other = factor(lane.shape.user)
            ahead += lane.count_before(key if other == share else (level + (other > share)) << _PRIORITY_SHIFT)
        return ahead

    def check(self) -> None:
        jobs = []
        for request, kind in self.kinds.items():
            own = []
            for shape, lane in kind.lanes.items():
                lane.check()
                assert len(lane)
                for key, job in lane:
                    assert key == key_of(job)
                    assert shape == demand_of(job.spec, self._policy)[0]
                    assert shape.request == request
                    assert self._lane_of[job.id] is lane
                    own.append(job)
            assert dict(kind.priorities) == Counter(job.spec.priority for job in own)
            jobs += own
        oldest = [min(_age_key(job) for _, job in lane) for lane in self.lanes() if lane.shape.gpus]
        assert self._seniors == sorted(oldest)
        with_parent = {(job.spec.parent, job.id) for job in jobs if job.spec.parent is not None}
        assert with_parent == {(parent, child) for parent, own in self.children.items() for child in own}
        assert len(jobs) == len(self._lane_of)
