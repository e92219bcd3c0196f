"""Jobs that wait for resources alone, and their order.

The order is priority, then the user's fair share, then the time bonus, then the id. All but the share is
fixed while a job waits, and is packed into one integer key.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import merge

from gflow.model.job import Job, Spec
from gflow.model.rules import Policy
from gflow.scheduler.demand import Shape, Size, demand_of
from gflow.scheduler.lane import Lane

_PRIORITY_SHIFT = 48
_DAY = 86400

Factor = Callable[[str], float]


def _rank(spec: Spec) -> int:
    limit = spec.time_limit
    bonus = 100 if limit is None else 200 + int(100 * (1 - min(limit / _DAY, 1)))
    return (255 - spec.priority) << _PRIORITY_SHIFT | (300 - bonus) << 32


def key_of(job: Job) -> int:
    return _rank(job.spec) | job.id


def priority_of(key: int) -> int:
    return 255 - (key >> _PRIORITY_SHIFT)


class UserLanes:
    __slots__ = ("lanes", "priorities")

    def __init__(self) -> None:
        self.lanes: dict[Shape, Lane] = {}
        self.priorities: Counter[int] = Counter()


class Ready:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._lane_of: dict[int, Lane] = {}
        self._last: tuple[Spec, Shape, Size, int] | None = None
        self.users: dict[str, UserLanes] = {}
        self.cpu_jobs = 0

    def __len__(self) -> int:
        return len(self._lane_of)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._lane_of

    def add(self, job: Job) -> None:
        spec = job.spec
        if self._last is None or self._last[0] is not spec:  # a sweep's tasks come in a row
            self._last = (spec, *demand_of(spec, self._policy), _rank(spec))
        _, shape, size, rank = self._last
        user = self.users.get(spec.user)
        if user is None:
            user = self.users[spec.user] = UserLanes()
        lane = user.lanes.get(shape)
        if lane is None:
            lane = user.lanes[shape] = Lane(shape, size)
        lane.add(rank | job.id, job, size)
        user.priorities[spec.priority] += 1
        self._lane_of[job.id] = lane
        self.cpu_jobs += not spec.gpus

    def discard(self, job: Job) -> None:
        lane = self._lane_of.pop(job.id, None)
        if lane is None:
            return
        spec = job.spec
        user = self.users[spec.user]
        lane.remove(key_of(job))
        self.cpu_jobs -= not spec.gpus
        user.priorities[spec.priority] -= 1
        if not user.priorities[spec.priority]:
            del user.priorities[spec.priority]
        if not len(lane):
            del user.lanes[lane.shape]
        if not user.lanes:
            del self.users[spec.user]

    def lanes(self) -> Iterator[Lane]:
        for user in self.users.values():
            yield from user.lanes.values()

    def in_order(self, factor: Factor) -> Iterator[Job]:
        def entries(lane: Lane) -> Iterator[tuple[int, float, int, Job]]:
            share = -factor(lane.shape.user)
            return ((key >> _PRIORITY_SHIFT, share, key, job) for key, job in lane)

        return (entry[3] for entry in merge(*map(entries, self.lanes())))

    def count_above(self, priority: int) -> int:
        return sum(n for user in self.users.values() for other, n in user.priorities.items() if other > priority)

    def count_ahead(self, job: Job, factor: Factor) -> int:
        key, share = key_of(job), factor(job.spec.user)
        level = key >> _PRIORITY_SHIFT
        ahead = 0
        for name, user in self.users.items():
            other = factor(name)
            bound = key if other == share else (level + (other > share)) << _PRIORITY_SHIFT
            ahead += sum(lane.count_before(bound) for lane in user.lanes.values())
        return ahead

    def check(self) -> None:
        jobs = []
        for name, user in self.users.items():
            own = []
            for shape, lane in user.lanes.items():
                lane.check()
                assert len(lane)
                for key, job in lane:
                    assert key == key_of(job)
                    assert shape == demand_of(job.spec, self._policy)[0]
                    assert shape.user == name
                    assert self._lane_of[job.id] is lane
                    own.append(job)
            assert dict(user.priorities) == Counter(job.spec.priority for job in own)
            jobs += own
        assert len(jobs) == len(self._lane_of)
        assert self.cpu_jobs == sum(not job.spec.gpus for job in jobs)
