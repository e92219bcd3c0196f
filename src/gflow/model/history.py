"""What the scheduler may ask about jobs that it no longer holds."""

from collections.abc import Sequence
from typing import Protocol

from gflow.model.job import Job


class History(Protocol):
    """A read-only view that includes every change up to the last event."""

    def job(self, job_id: int) -> Job | None: ...

    def sweep_failures(self, sweep: int) -> Sequence[int]:
        """Members that ended without success and have not been replaced."""
        ...

    def cancelled_by(self, dependency: int) -> Sequence[Job]: ...

    def group_members(self, group: str) -> Sequence[Job]: ...

    def group_owner(self, group: str) -> int | None: ...

    def array_tasks(self, sweep: int) -> dict[int, int]:
        """The id of each task that has not been replaced, by its index."""
        ...

    def live_namesakes(self, user: str, name: bytes | None) -> Sequence[int]: ...
