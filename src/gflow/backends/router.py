"""One back end that stands for several, and hands each job to its own."""

from collections.abc import Mapping, Sequence

from gflow.backends.interface import Backend
from gflow.model.job import Job


class Router:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends

    def launch(self, job: Job, environment: bytes | None, script_text: bytes | None) -> None:
        self._backends[job.backend].launch(job, environment, script_text)

    def terminate(self, job: Job) -> None:
        self._backends[job.backend].terminate(job)

    def retime(self, job: Job) -> None:
        self._backends[job.backend].retime(job)

    def adopt(self, running: Sequence[Job], rebooted: bool) -> None:
        for name, backend in self._backends.items():
            backend.adopt([job for job in running if job.backend == name], rebooted)

    def forget(self, job_id: int, run: int) -> None:
        for backend in self._backends.values():
            backend.forget(job_id, run)

    def log_path(self, job: Job) -> bytes | None:
        return self._backends[job.backend].log_path(job)

    def supervisors(self) -> set[int]:
        return {pid for backend in self._backends.values() for pid in backend.supervisors()}

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()
