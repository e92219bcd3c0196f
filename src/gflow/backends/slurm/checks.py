"""What must work before an owner's job can be sent to a cluster, tried step by step."""

import time

from msgspec import Struct

from gflow.backends.slurm.cluster_shell import ClusterError, one_line
from gflow.backends.slurm.owner_session import OwnerSession


class ClusterCheck(Struct):
    name: str
    ok: bool
    detail: str
    seconds: float


async def _login(session: OwnerSession) -> str:
    account = (await session.login_shell.run("introduce")).facts["account"]
    return f"{account.get('name')} on {account.get('host')}"


async def _version(session: OwnerSession) -> str:
    answer = (await session.login_shell.run("tell_version")).facts["slurm"]
    if "version" not in answer:
        raise ClusterError(answer.get("failed", "sbatch gave no answer"))
    return answer["version"]


async def _queue(session: OwnerSession) -> str:
    await session.monitor.listing(session.uid)
    return "squeue answers"


async def _state_dir(session: OwnerSession) -> str:
    await session.in_runs(":\n", needs_slurm=False)
    return (await session.paths()).runs


async def run_all(session: OwnerSession) -> list[ClusterCheck]:
    """Up to the first that fails."""
    results: list[ClusterCheck] = []
    for name, step in (("login", _login), ("version", _version), ("queue", _queue), ("state_dir", _state_dir)):
        began = time.monotonic()
        try:
            ok, detail = True, one_line(await step(session))
        except ClusterError as failure:
            ok, detail = False, str(failure)
        results.append(ClusterCheck(name, ok, detail, time.monotonic() - began))
        if not ok:
            break
    return results
