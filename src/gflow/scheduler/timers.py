"""Jobs that wait for their begin time."""

from collections.abc import Iterator
from heapq import heappop, heappush


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._due: dict[int, float] = {}

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._due

    def __len__(self) -> int:
        return len(self._due)

    def add(self, job_id: int, at: float) -> None:
        self._due[job_id] = at
        heappush(self._heap, (at, job_id))

    def discard(self, job_id: int) -> None:
        self._due.pop(job_id, None)

    def next_time(self) -> float | None:
        while self._heap and self._due.get(self._heap[0][1]) != self._heap[0][0]:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: float) -> Iterator[int]:
        while (at := self.next_time()) is not None and at <= now:
            job_id = heappop(self._heap)[1]
            del self._due[job_id]
            yield job_id
