"""Who gives way to whom. Only a preemptible or resumable job ever does, and only in these cases:

- to a higher priority;
- to the first blocked job, if it only filled in on what was reserved;
- to another user, if it is beyond its owner's GPU quota;
- if it is resumable and has had its turn, to a job that has run much less and gives back what it takes.
"""

from collections.abc import Callable, Iterable, Iterator
from math import inf

from gflow.model.job import Job, Stop
from gflow.model.quotas import Scope
from gflow.model.rules import Policy
from gflow.scheduler.policy.demand import Allocation, Shape
from gflow.scheduler.policy.order import Order, Rank, cost_of
from gflow.scheduler.policy.quotas import QuotaTracker

_MUCH_LESS = 4
"""A job has run much less than another if the other has run this many times as long."""
_TURN_SHARE = 0.1
_OWED_SECS = 12 * 3600
_WEIGHTS: tuple[Callable[[Allocation], int], ...] = (
    lambda allocation: len(allocation.gpus),
    lambda allocation: allocation.size.memory_mb,
    lambda allocation: allocation.shape.cpus,
    lambda allocation: allocation.size.gpu_memory_mb,
)


def _secs_run(allocation: Allocation, now: float) -> float:
    return allocation.job.earlier_secs + now - allocation.start


def turn_ends_at(allocation: Allocation, policy: Policy) -> float:
    """A resumable job's turn is a tenth of what it had run before, so the longer it runs the less it is stopped."""
    earlier, least = allocation.job.earlier_secs, policy.min_turn_secs
    return allocation.start + max(least, _TURN_SHARE * earlier, _MUCH_LESS * least - earlier)


def is_owed_gpus(job: Job, now: float) -> bool:
    """Whether a waiting resumable job has lately given up GPUs that were its own."""
    run = job.preempted_runs[-1]
    return bool(run.gpus) and not run.requeued and not run.filled_in and now < run.end + _OWED_SECS


def will_be_owed_gpus(leaving: Job, priority: int) -> bool:
    """By a job of this priority."""
    gives_way = leaving.spec.resumable and leaving.stop in (None, Stop.PREEMPT)
    return gives_way and leaving.fills_for is None and leaving.spec.priority >= priority


def is_passing(allocation: Allocation, policy: Policy, now: float) -> bool:
    """Whether a running job may well be gone soon: it has a brief limit, or is resumable and has only just begun."""
    if allocation.shape.resumable:
        return _secs_run(allocation, now) < _MUCH_LESS * policy.min_turn_secs
    return allocation.shape.gives_back


class Preemptible:
    """The running jobs that can give way, at one moment."""

    def __init__(
        self, running: Iterable[Allocation], quotas: QuotaTracker, order: Order, policy: Policy, now: float
    ) -> None:
        self._now = now
        self._all = [each for each in running if each.shape.preemptible]
        self._ranks = {
            each.job.id: order.rank_at_cost(
                each.job, each.shape, cost_of(each.job, each.estimate, policy, now - each.start)
            )
            for each in self._all
        }
        """Where each would be in the queue. One that would come straight back is not stopped."""
        resumable = [each for each in self._all if each.shape.resumable]
        takes_turns = policy.queue == "backfill"
        self._had_turn = {each.job.id for each in resumable if takes_turns and turn_ends_at(each, policy) <= now}
        self.beyond_quota = set(_beyond_quota(resumable, quotas))

    def for_job(
        self, shape: Shape, rank: Rank, secs_run: float, is_first_blocked: bool, is_behind_another_user: bool
    ) -> Iterator[Allocation]:
        """Behind another user's blocked job, a user's jobs take no turns among themselves, so that they end."""
        for each in self._all:
            job, own_rank, is_own = each.job, self._ranks[each.job.id], each.shape.user == shape.user
            is_later = own_rank > rank
            is_outranked = own_rank.level > rank.level
            is_spare = job.id in self.beyond_quota and not is_own
            fills_in = job.fills_for is not None and is_later
            has_run_more = job.id in self._had_turn and _secs_run(each, self._now) >= _MUCH_LESS * secs_run
            takes_turns = shape.gives_back and is_later and not (is_own and is_behind_another_user)
            if is_outranked or is_spare or (fills_in and is_first_blocked) or (has_run_more and takes_turns):
                yield each

    def for_any(self, shape: Shape, priority: int, is_first_blocked: bool) -> Iterator[int]:
        """All that could give way to a job of anybody's with this request, and at most this priority."""
        anybodys = shape._replace(user="")
        return (each.job.id for each in self.for_job(anybodys, Rank(-priority, -inf, 0), 0, is_first_blocked, False))

    def for_reservation(self, job: Job, rank: Rank) -> set[int]:
        """Those that are sure to give way once the rest of what the job needs is free."""
        return {
            each.job.id
            for each in self._all
            if each.job.spec.priority < job.spec.priority
            or (each.job.fills_for is not None and self._ranks[each.job.id] > rank)
            or (each.job.id in self.beyond_quota and each.shape.user != job.spec.user)
        }


def _beyond_quota(resumable: list[Allocation], quotas: QuotaTracker) -> Iterator[int]:
    """Those that take their owners past `max_running_gpus`: the youngest, as many as that takes."""
    excess: dict[str, float] = {}
    for each in sorted((each for each in resumable if each.gpus), key=lambda each: (-each.start, -each.job.id)):
        subject = (Scope.USER, user := each.shape.user)
        if excess.setdefault(user, quotas.running_gpus[subject] - quotas.caps(subject).running_gpus) > 0:
            excess[user] -= len(each.gpus)
            yield each.job.id


def choose_victims(candidates: list[Allocation], enough: Callable[[set[int]], bool]) -> list[Allocation] | None:
    """The fewest and then the youngest whose going is enough, or None if no choice is."""
    by_id = {t.job.id: t for t in sorted(candidates, key=lambda t: (t.job.started_at or 0, t.job.id))}
    oldest_first = list(by_id)
    if not enough(set(by_id)):
        return None
    # Sparing the smallest first leaves few. What is small depends on what is short, so each measure is tried.
    choices = []
    for order in {tuple(t.job.id for t in sorted(by_id.values(), key=weight)): None for weight in _WEIGHTS}:
        victims = set(by_id)
        for spared in order:
            if enough(victims - {spared}):
                victims.remove(spared)
        choices.append(victims)
    victims = min(choices, key=len)
    for position, older in enumerate(oldest_first):
        for younger in reversed(oldest_first[position + 1 :]) if older in victims else ():
            if younger not in victims and enough(swapped := victims - {older} | {younger}):
                victims = swapped
                break
    return [by_id[job_id] for job_id in oldest_first if job_id in victims]
