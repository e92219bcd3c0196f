"""What the scheduler may ask about jobs that it no longer holds."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from gflow.model.job import Job
from gflow.model.states import State


class Outcomes(Protocol):
    """The part that dependencies need."""

    def job(self, job_id: int) -> Job | None: ...

    def sweep_failures(self, sweep: int) -> Sequence[int]:
        """Members that ended without success and were neither replaced nor stopped early."""
        ...


class History(Outcomes, Protocol):
    """A read-only view that includes every change up to the last event."""

    def sweep_members_in(self, sweep: int, state: State, limit: int = -1) -> Sequence[int]: ...

    def failed_tasks(self, sweep: int) -> set[int]:
        """The first job of each task of which an attempt has failed or timed out."""
        ...

    def cancelled_by(self, dependency: int) -> Sequence[Job]: ...

    def group_members(self, group: str) -> Sequence[Job]: ...

    def group_owner(self, group: str) -> int | None: ...

    def array_tasks(self, sweep: int) -> dict[int, int]:
        """The id of each task that has not been replaced, by its index."""
        ...

    def live_namesakes(self, user: str, name: bytes | None) -> Sequence[int]: ...

    def gpu_secs_held(self, since: float, until: float) -> Mapping[tuple[str, str | None], float]:
        """By user and project, of the runs on this machine that have ended."""
        ...
