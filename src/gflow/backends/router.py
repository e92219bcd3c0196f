"""One back end that stands for several, and hands each job to its own."""

from collections.abc import Mapping, Sequence

from gflow.backends.interface import Backend, RunFacts
from gflow.model.job import Audience, Job


class Router(Backend):
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends

    def prepare(self, job: Job) -> None:
        self._backends[job.backend].prepare(job)

    def launch(self, job: Job, environment: bytes | None, script_text: bytes | None) -> None:
        self._backends[job.backend].launch(job, environment, script_text)

    def terminate(self, job: Job) -> None:
        self._backends[job.backend].terminate(job)

    def retime(self, job: Job) -> None:
        self._backends[job.backend].retime(job)

    def signal(self, job: Job, number: int, audience: Audience) -> None:
        self._backends[job.backend].signal(job, number, audience)

    def adopt(self, running: Sequence[Job], rebooted: bool) -> None:
        for name, backend in self._backends.items():
            backend.adopt([job for job in running if job.backend == name], rebooted)

    def forget(self, job_id: int, run: int) -> None:
        for backend in self._backends.values():
            backend.forget(job_id, run)

    def log_path(self, job: Job) -> bytes | None:
        return self._backends[job.backend].log_path(job)

    def run_facts(self, job: Job) -> RunFacts | None:
        return self._backends[job.backend].run_facts(job)

    def service_port(self, job: Job) -> int | None:
        return self._backends[job.backend].service_port(job)

    def exec_socket(self, job: Job) -> str | None:
        return self._backends[job.backend].exec_socket(job)

    def tell_terminals(self, job: Job, text: str) -> None:
        self._backends[job.backend].tell_terminals(job, text)

    def error_log_path(self, job: Job) -> bytes | None:
        return self._backends[job.backend].error_log_path(job)

    def supervisors(self) -> dict[int, int]:
        return {pid: job for backend in self._backends.values() for pid, job in backend.supervisors().items()}

    def cgroup_versions(self) -> dict[str, int]:
        return {name: v for backend in self._backends.values() for name, v in backend.cgroup_versions().items()}

    async def refresh_log(self, job: Job) -> None:
        await self._backends[job.backend].refresh_log(job)

    async def check(self, caller: int) -> None:
        for backend in self._backends.values():
            await backend.check(caller)

    async def wind_down(self) -> None:
        for backend in self._backends.values():
            await backend.wind_down()

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()
