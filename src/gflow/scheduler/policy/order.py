"""The order of the queue.

A higher priority comes first. Within a priority the lowest score comes first:

    score = log2(the job's cost) + 16 * (its user's share of recent use) ** 3 - (weeks that it has waited) / 4

The cost is the expected run time. A resumable job can be stopped again, so its cost is only the turns that it has had
so far. Costs go in steps of a fifth, and the first minutes count alike, so that noise reorders nothing.

The share is cubed so that it hardly matters among light users, but a user who has had most of the machine comes after
everybody else, even with much shorter jobs. For jobs without a GPU it is the cube root instead, so that even a little
use counts: such a job is often the step that somebody's GPU job waits for.

Waiting counts for little: it puts equal jobs in order of arrival, and brings every job to the front in the end. When
it counts for more, long jobs go first in a busy week, and the mean wait grows.

Under the `greedy` policy the order is gflow's: the lowest share, then the shortest limit, then the lowest id.

All but the share is packed into one integer `key`, by which one user's waiting jobs are kept sorted.
"""

from collections.abc import Mapping
from math import log2
from typing import NamedTuple

from gflow.model.job import Job
from gflow.model.rules import Policy
from gflow.scheduler.policy.demand import Shape
from gflow.scheduler.policy.estimates import Estimate

_SHARE_WEIGHT = 16
_STEPS_PER_DOUBLING = 4
_LEAST_COST_SECS = 900
_MOST_TURNS_COUNTED = 16
"""Beyond this, resumable jobs run in order of arrival. Taking turns would make all of them late."""
_DAY = 86400
_STEP_SECS = 7 * _DAY
"""A step in cost is worth arriving this much later, so cost and arrival make one time."""
_PRIORITY_SHIFT, _TIME_SHIFT = 88, 32
_TIME_MASK = (1 << _PRIORITY_SHIFT - _TIME_SHIFT) - 1


class Rank(NamedTuple):
    """Lower is earlier."""

    level: int
    """Minus the priority."""
    score: float
    key: int


def cost_of(job: Job, estimate: Estimate, policy: Policy, running_secs: float = 0) -> float:
    if job.spec.resumable:
        return _LEAST_COST_SECS * min((job.earlier_secs + running_secs) / policy.min_turn_secs, _MOST_TURNS_COUNTED)
    return estimate.blended_secs


def prefix_of(job: Job, cost: float, policy: Policy) -> int:
    """The part of the key that like jobs share."""
    limit = job.spec.time_limit
    if policy.queue == "greedy":
        step = 200 if limit is None else 100 - int(100 * (1 - min(limit / _DAY, 1)))
    else:
        step = int(_STEPS_PER_DOUBLING * log2(1 + cost / _LEAST_COST_SECS))
    return (255 - job.spec.priority) << _PRIORITY_SHIFT | step * _STEP_SECS << _TIME_SHIFT


def arrival_of(job: Job, policy: Policy) -> int:
    """The rest of the key, which is added to that."""
    return job.id if policy.queue == "greedy" else int(max(0, job.queued_at or 0)) << _TIME_SHIFT | job.id


def priority_of(key: int) -> int:
    return 255 - (key >> _PRIORITY_SHIFT)


class Order:
    """Ranks jobs, with everybody's shares as they are at one moment."""

    def __init__(self, policy: Policy, gpu_shares: Mapping[str, float], cpu_shares: Mapping[str, float]) -> None:
        self._policy = policy
        self._gpu_scores = {user: _SHARE_WEIGHT * share**3 for user, share in gpu_shares.items()}
        self._cpu_scores = {user: _SHARE_WEIGHT * share ** (1 / 3) for user, share in cpu_shares.items()}
        self._score_per_sec = 0 if policy.queue == "greedy" else 1 / (_STEPS_PER_DOUBLING * _STEP_SECS)

    def rank(self, key: int, shape: Shape | None) -> Rank:
        """Without a shape, the earliest that anybody's job with this key could have."""
        for_share = (self._gpu_scores if shape.gpus else self._cpu_scores).get(shape.user, 0) if shape else 0
        score = (key >> _TIME_SHIFT & _TIME_MASK) * self._score_per_sec + for_share
        return tuple.__new__(Rank, ((key >> _PRIORITY_SHIFT) - 255, score, key))  # at half the cost of Rank(...)

    def rank_at_cost(self, job: Job, shape: Shape, cost: float) -> Rank:
        return self.rank(prefix_of(job, cost, self._policy) + arrival_of(job, self._policy), shape)
