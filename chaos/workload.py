"""What the accounts submit, from a seed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Any

USERS = ("root", "owner", "other", "admin")
GPUS = 8
OUTSIDERS_GPU = 7
"""A process from outside the queue is on it all the time."""
RUNNING_QUOTA = {"other": 3}
FOR_EVER = 3600


@dataclass
class Order:
    """One submission, and what became of it."""

    mark: str
    user: str
    act: str = "succeed"
    """One of those in job.sh."""
    seconds: float = 0
    fields: dict[str, Any] = field(default_factory=dict)
    """Of the Job object."""
    tasks: int = 1
    after: "Order | None" = None
    ends_as: str = "Finished"
    by_command: bool = False
    is_entered: bool = False
    """Its owner runs a command inside it, before it is cancelled."""
    ids: list[int] = field(default_factory=list)
    """As the daemon answered."""

    def words(self, directory: object) -> list[str]:
        lock = "shared" if self.fields.get("gpu_sharing_mode") == "Shared" else "exclusive"
        arguments = directory, self.mark, self.act, f"{self.seconds:g}", lock, self.fields.get("cpus", 0)
        return ["bash", f"{directory}/job.sh", *map(str, arguments)]


def _kinds(random: Random) -> list[dict[str, Any]]:
    def gpus(*choices: int, **more: object) -> dict[str, Any]:
        return {"gpus": random.choice(choices), **more}

    shared = gpus(1, gpu_sharing_mode="Shared", gpu_memory_limit_mb=8000)
    brief = {"secs": 1, "nanos": 0}
    return [
        *({"fields": gpus(0, 1, 1, 2, 4)} for _ in range(3)),
        {"fields": gpus(0, 1, 2), "by_command": True},
        {"fields": gpus(0, 1), "tasks": random.randint(2, 24)},
        {"fields": gpus(1, max_concurrent=2), "tasks": random.randint(3, 8)},
        {"fields": shared, "tasks": random.randint(1, 6)},
        {"fields": gpus(0, 1, cpus=1), "tasks": random.randint(1, 4)},
        {"fields": gpus(1, memory_limit_mb=64), "tasks": random.randint(1, 4)},
        {"fields": gpus(1, 2, preemptible=True, priority=1), "seconds": 0.4, "tasks": 2},
        {"fields": gpus(1, 2, resumable=True, priority=1), "seconds": 0.4, "tasks": 2},
        {"fields": gpus(0, 1, metric=["score"]), "tasks": random.randint(1, 6)},
        {"fields": gpus(0), "seconds": FOR_EVER, "ends_as": "Cancelled", "is_entered": True},
        {"fields": gpus(0, 1, max_retries=2), "act": "flaky", "tasks": random.randint(1, 3)},
        {"fields": gpus(1), "act": "fail", "ends_as": "Failed"},
        {"fields": gpus(1), "act": "litter"},
        {"fields": gpus(1, memory_limit_mb=24), "act": "grow", "seconds": FOR_EVER, "ends_as": "Failed"},
        {"fields": gpus(0, 1, time_limit=brief), "seconds": FOR_EVER, "ends_as": "Timeout"},
        {"fields": gpus(0, 1), "act": random.choice(("resist", "litter")), "seconds": FOR_EVER, "ends_as": "Cancelled"},
    ]


def orders(seed: int, user: str) -> Iterator[Order]:
    """Without end. The first round has every kind, so that a short run meets them; later, slow kinds are rarer."""
    random, numbers = Random(f"{seed} {user}"), count()
    previous = None
    for round_number in count():
        kinds = [kind for kind in _kinds(random) if not round_number or "seconds" not in kind or random.random() < 0.3]
        random.shuffle(kinds)
        for kind in kinds:
            order = Order(f"{user}-{next(numbers)}", user, **{"seconds": random.choice((0, 0, 0.01, 0.05))} | kind)
            if random.random() < 0.2 and order.ends_as != "Cancelled":
                order.after = previous
            yield (previous := order)
