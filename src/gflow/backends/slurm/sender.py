"""Handing one owner's runs to sbatch, many in a call."""

import logging

from gflow.backends.slurm import request, shell, snapshots
from gflow.backends.slurm.desk import Desk
from gflow.backends.slurm.line import Trouble, one_line
from gflow.backends.slurm.places import Places
from gflow.backends.slurm.run import Phase, Run

log = logging.getLogger(__name__)

_RUNS_AT_ONCE, _BYTES_AT_ONCE = 20, 1 << 20


async def send_next(desk: Desk) -> None:
    """Sends some of the unsent runs. If the cluster cannot be reached, all of them leave the desk."""
    station = desk.station
    try:
        if station.fault is None:
            await _send(desk, await desk.places())
            return
        error = None
    except Trouble as trouble:
        # Such jobs would come back for ever, or hold the places that max_jobs gives to all owners.
        is_personal = await station.is_personal(desk.uid, trouble)
        error = f"it cannot be sent to cluster {station.name}: {trouble}" if is_personal else None
    for run in desk.in_phase(Phase.UNSENT):
        desk.fail(run, error) if error else desk.give_back(run)


async def _send(desk: Desk, places: Places) -> None:
    batch = desk.in_phase(Phase.UNSENT)[:_RUNS_AT_ONCE]
    for snapshot in dict.fromkeys(run.job.spec.snapshot for run in batch):
        if snapshot and (error := await snapshots.copy(snapshot, desk.line, places)):
            for run in desk.in_phase(Phase.UNSENT):
                if run.job.spec.snapshot == snapshot:
                    desk.fail(run, error)
    calls, sending = "", []
    for run in batch:
        if run.phase is Phase.UNSENT and len(calls) < _BYTES_AT_ONCE:
            calls += request.submission(run, desk.station.cluster, places, desk.logs.size(run.job))[:-1] + " || break\n"
            sending.append(run)
    if sending:
        await _submit(desk, sending, f"{shell.assign(job_sh=shell.source('job.sh'))}for _ in once; do\n{calls}done\n")


async def _submit(desk: Desk, runs: list[Run], calls: str) -> None:
    for run in runs:
        run.enter(Phase.SENDING)
    otherwise = Phase.IN_DOUBT
    try:
        facts = (await desk.in_runs(calls)).facts
        otherwise = Phase.UNSENT  # the script stopped before it came to them
        troubles = [trouble for run in runs if (trouble := _take_in(desk, run, facts[run.name]))]
    except Trouble as trouble:
        otherwise = Phase.UNSENT if trouble.did_nothing else otherwise
        raise
    finally:
        for run in runs:
            if run.phase is Phase.SENDING:
                run.enter(otherwise)
                if otherwise is Phase.UNSENT and run.is_stopping:
                    desk.give_back(run)
    if troubles:
        raise troubles[0]


def _take_in(desk: Desk, run: Run, answer: dict[str, str]) -> Trouble | None:
    if "id" in answer:
        log.info("Job %d is job %s of cluster %s", run.job.id, answer["id"], run.cluster)
        run.environment = run.script_text = None
        run.enter(Phase.ACCEPTED)
        desk.saw(run, answer["id"])
    elif "refused" in answer:
        desk.fail(run, one_line(f"cluster {run.cluster}: {answer['refused'].replace('sbatch: error: ', '')}"))
    elif "unsure" in answer:
        run.enter(Phase.IN_DOUBT)
        return Trouble(answer["unsure"] or "sbatch gave no answer")
    elif "unsent" in answer:
        return Trouble(answer["unsent"])
    return None
