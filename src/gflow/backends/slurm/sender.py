"""Handing one owner's runs to sbatch, many in a call."""

import logging
import re

from gflow.backends.slurm import request, shell, snapshots
from gflow.backends.slurm.cluster_paths import ClusterPaths
from gflow.backends.slurm.cluster_shell import ClusterError, LoginRefused, one_line
from gflow.backends.slurm.owner_session import OwnerSession
from gflow.backends.slurm.run import Phase, Run

log = logging.getLogger(__name__)

_RUNS_AT_ONCE, _BYTES_AT_ONCE = 20, 1 << 20
_NOISE = r"sbatch: (error: )?|Batch job submission failed: |, (sleeping and )?retrying\.?"


async def send_next(session: OwnerSession) -> None:
    """Sends some of the unsent runs. If the cluster cannot take them now, all of them go back to the queue or fail."""
    monitor, error = session.monitor, None
    try:
        if monitor.fault is None and session.pause is None:
            await _send(session, await session.paths())
            return
    except ClusterError as failure:
        if await monitor.is_personal(session.uid, failure):
            if isinstance(failure, LoginRefused):
                session.pause = str(failure)
            else:  # such jobs would come back for ever, or hold the places that max_jobs gives to all owners
                error = f"it cannot be sent to cluster {monitor.name}: {failure}"
    if session.pause is not None:
        session.put_off(session.in_phase(Phase.UNSENT), session.pause)
    for run in session.in_phase(Phase.UNSENT):
        session.fail(run, error) if error else session.give_back(run)


async def _send(session: OwnerSession, paths: ClusterPaths) -> None:
    for run in session.in_phase(Phase.UNSENT):
        if problem := run.job.spec.problem_with_tasks:  # since an update
            session.fail(run, problem)
    batch = session.in_phase(Phase.UNSENT)[:_RUNS_AT_ONCE]
    for snapshot in dict.fromkeys(run.job.spec.snapshot for run in batch):
        if snapshot and (error := await snapshots.copy(snapshot, session.login_shell, paths)):
            for run in session.in_phase(Phase.UNSENT):
                if run.job.spec.snapshot == snapshot:
                    session.fail(run, error)
    calls, sending = "", []
    for run in batch:
        if run.phase is Phase.UNSENT and len(calls) < _BYTES_AT_ONCE:
            calls += (
                request.submission(run, session.monitor.cluster, paths, session.logs.size(run.job))[:-1] + " || break\n"
            )
            sending.append(run)
    if sending:
        sources = shell.assign(variables_sh=shell.source("variables.sh"), job_sh=shell.source("job.sh"))
        await _submit(session, sending, f"{sources}for _ in once; do\n{calls}done\n")


async def _submit(session: OwnerSession, runs: list[Run], calls: str) -> None:
    for run in runs:
        run.enter(Phase.SENDING)
    otherwise = Phase.IN_DOUBT
    try:
        facts = (await session.in_runs(calls)).facts
        otherwise = Phase.UNSENT  # the script stopped before it came to them
        troubles = [failure for run in runs if (failure := _take_in(session, run, facts[run.name]))]
    except ClusterError as failure:
        otherwise = Phase.UNSENT if failure.did_nothing else otherwise
        raise
    finally:
        for run in runs:
            if run.phase is Phase.SENDING:
                run.enter(otherwise)
                if otherwise is Phase.UNSENT and run.is_stopping:
                    session.give_back(run)
    if troubles:
        raise troubles[0]


def _take_in(session: OwnerSession, run: Run, answer: dict[str, str]) -> ClusterError | None:
    if "id" in answer:
        log.info("Job %d is job %s of cluster %s", run.job.id, answer["id"], run.cluster)
        run.environment = run.script_text = None
        run.enter(Phase.ACCEPTED)
        session.pauses_in_a_row = 0
        session.saw(run, answer["id"])
    elif "refused" in answer:
        session.fail(run, one_line(f"cluster {run.cluster}: {answer['refused'].replace('sbatch: error: ', '')}"))
    elif "later" in answer:
        session.put_off([run], one_line(re.sub(_NOISE, "", answer["later"])))
    elif "unsure" in answer:
        run.enter(Phase.IN_DOUBT)
        return ClusterError(answer["unsure"] or "sbatch gave no answer")
    elif "unsent" in answer:
        return ClusterError(answer["unsent"])
    return None
