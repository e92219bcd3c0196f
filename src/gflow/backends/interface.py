"""What the engine asks of a place where jobs run."""

from collections.abc import Callable, Sequence
from typing import Protocol

from gflow.model.job import Audience, Ending, Job

OnEnding = Callable[[int, int, Ending], None]
"""Called once for each run, with the job's id and the run's number, when none of its processes is left."""


class Backend(Protocol):
    """No call blocks, and all but `prepare` follow the commit of what they do."""

    def prepare(self, job: Job) -> None:
        """Comes just before the commit that starts a run, which may still fail. It must start nothing."""

    def launch(self, job: Job, environment: bytes | None, script_text: bytes | None) -> None: ...

    def terminate(self, job: Job) -> None: ...

    def retime(self, job: Job) -> None: ...

    def signal(self, job: Job, number: int, audience: Audience) -> None: ...

    def adopt(self, running: Sequence[Job], rebooted: bool) -> None:
        """Takes over the runs that an earlier daemon began, and reports those that are over."""

    def forget(self, job_id: int, run: int) -> None:
        """The run's ending is stored, so its traces may go."""

    def log_path(self, job: Job) -> bytes | None: ...

    def supervisors(self) -> dict[int, int]:
        """Job ids, by the pids on this machine whose descendants they are."""

    def close(self) -> None:
        """Leaves the jobs running."""
