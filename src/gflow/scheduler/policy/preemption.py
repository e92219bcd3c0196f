"""Who gives way to whom."""

from collections.abc import Callable

from gflow.scheduler.policy.demand import Allocation

_WEIGHTS: tuple[Callable[[Allocation], int], ...] = (
    lambda allocation: len(allocation.gpus),
    lambda allocation: allocation.size.memory_mb,
    lambda allocation: allocation.shape.cpus,
    lambda allocation: allocation.size.gpu_memory_mb,
)


def gives_way(allocation: Allocation, priority: int, held_job: int | None = None) -> bool:
    """A preemptible job gives way to a higher priority.

    One that fills a hold also gives way to that held job, and to any of its own priority that holds after it.
    """
    running = allocation.job
    if not allocation.shape.preemptible or running.started_at is None:
        return False
    if held_job is not None and running.fills_for is not None:
        return running.spec.priority <= priority or running.fills_for == held_job
    return running.spec.priority < priority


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
