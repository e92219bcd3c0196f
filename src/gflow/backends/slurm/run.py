"""One run of a job on a cluster, and what is still to be done about it."""

import hashlib
import time
from enum import Enum, auto

from gflow.model.job import Audience, Ending, Job

TOKEN_PATTERN = r"\.g([0-9a-f]{16})\|"


class Phase(Enum):
    UNSENT = auto()
    SENDING = auto()
    IN_DOUBT = auto()
    """Slurm may or may not have it."""
    ACCEPTED = auto()
    OVER = auto()
    """Its ending is known, and is reported once its log is here."""


class Run:
    def __init__(self, job: Job, instance: str, phase: Phase) -> None:
        assert job.remote is not None
        self.job, self.number, self.cluster, self.phase = job, job.run, job.remote.cluster, phase
        self.mark = f"{instance}.{job.id}.{job.run}"
        # All of this is stored before sbatch is called. The time keeps it unique after a backup has been restored.
        self.token = hashlib.sha256(f"{self.mark}.{job.remote.sent_at!r}".encode()).hexdigest()[:16]
        self.name, self.slurm_name = f"{job.id}.g{self.token}", f"{job.name[:100]}.g{self.token}"
        self.environment: bytes | None = None
        self.script_text: bytes | None = None

        self.id, self.reason, self.has_started = job.remote.id, job.remote.reason, job.started_at is not None
        """As last reported."""
        self.last_state: str | None = None
        self.since = time.monotonic()
        """A listing that was begun before this says nothing about it."""
        self.may_be_fenced = False
        self.may_have_files = phase is not Phase.UNSENT
        self.ending: Ending | None = None

        self.is_stopping = self.cancel_is_due = job.stop is not None
        self.retime_is_due = False
        self.signals: list[tuple[int, Audience]] = []

        self.log_is_due_at = 0.0
        self.log_is_lost = False
        self.log_starts: tuple[int, int] | None = None
        """Where its output begins in the log and the error log that are read here."""

    def enter(self, phase: Phase) -> None:
        self.phase, self.since, self.may_have_files = phase, time.monotonic(), True
