"""All that a run leaves to be judged by."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from chaos.workload import Order


class Line(NamedTuple):
    """Of the journal that job.sh writes."""

    kind: str
    job: int
    mark: str
    task: int
    attempt: int
    uid: int
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, job, mark, task, attempt, uid, value = text.split()
        return cls(kind, int(job), mark, int(task), int(attempt), int(uid), value)


@dataclass
class Evidence:
    uids: dict[str, int]
    """As whom each user's jobs should run."""
    orders: list[Order] = field(default_factory=list)
    journal: list[Line] = field(default_factory=list)
    jobs: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The daemon's account of them, at the end."""
    bereft: set[int] = field(default_factory=set)
    """The jobs whose shepherd was killed."""
    entered: list[tuple[int, str, str]] = field(default_factory=list)
    """For each `gjob exec`: the job, its owner, and the job id and uid that the command saw."""
    drained: list[tuple[int, float, float]] = field(default_factory=list)
    """A GPU, and a span of time in which the daemon had it drained."""
    left_over: list[str] = field(default_factory=list)
    database_faults: list[str] = field(default_factory=list)
    mishaps: list[str] = field(default_factory=list)
    """Refusals, tracebacks, a daemon that ended by itself, a queue that stood still."""
    tally: Counter[str] = field(default_factory=Counter)
