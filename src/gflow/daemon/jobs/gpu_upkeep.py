"""Joins the GPU watcher and the engine: what is read goes in as events, and what the scheduler needs is read."""

import asyncio
import logging
import os

import msgspec

from gflow.daemon.engine import Engine, Step
from gflow.interpreter import module_command
from gflow.machine.background import BackgroundTasks
from gflow.machine.gpus import probe
from gflow.machine.gpus.watcher import Watcher
from gflow.model.gpus import Probe
from gflow.model.job import Ending, Job
from gflow.scheduler.events import Launch, MachineSeen, ProbeEnded, XidSeen
from gflow.scheduler.handlers.gpus import gpu_health
from gflow.scheduler.policy.fit import inventory

log = logging.getLogger(__name__)

_PROBE_SECS = 60
_READING_LEAD_SECS = 0.2
"""Before the next shared job may start, so that the reading is there by then."""


class GpuUpkeep:
    def __init__(self, watcher: Watcher, engine: Engine) -> None:
        self._watcher, self._engine = watcher, engine
        self._is_watching = asyncio.Event()
        self._probing: set[str] = set()
        self._tasks = BackgroundTasks()

    async def start(self) -> None:
        """Posts the first reading."""
        watcher, engine = self._watcher, self._engine
        watcher.supervisors = engine.backend.supervisors
        await watcher.first_reading()
        engine.post(MachineSeen(watcher.machine))
        watcher.on_change = lambda machine: engine.post(MachineSeen(machine))
        watcher.on_xid = self._xid_seen
        engine.observers.add(self._after_step)
        self._is_watching.set()
        self._tasks.keep_running(watcher.run)
        self._tasks.keep_running(watcher.watch_driver)

    def close(self) -> None:
        self._tasks.close()
        self._watcher.close()

    async def run_ended(self, job: Job, ending: Ending) -> None:
        """Its GPUs are read first, so that the next job gets them in the same commit, and a failure has its cause."""
        if job.gpu_ids and not self._is_watching.is_set():  # it ended while the daemon was down
            await self._is_watching.wait()
        elif job.gpu_ids and self._watcher.has_nvml:
            if ending.exit_code != 0 and not (ending.stopped or ending.error):
                await self._watcher.check_driver()
            await self._watcher.recheck(job.gpu_ids)

    def _xid_seen(self, card: int, xid: int) -> None:
        log.warning("GPU %d reported Xid %d", card, xid)
        self._engine.post(XidSeen(card, xid))

    def _after_step(self, step: Step) -> None:
        queue = self._engine.queue
        self._watcher.release(gpu_health.cards_to_release(queue))
        for problem in (problem for _, outcome in step.applied for problem in outcome.gpu_problems):
            log.warning("%s", problem.text)
        launched = (effect.job for effect in step.applied[-1][1].effects if isinstance(effect, Launch))
        if any(queue.jobs[job_id].shares_gpus for job_id in launched):
            self._watcher.read_in(queue.policy.shared_start_gap_secs - _READING_LEAD_SECS)
        for gpu in inventory.ready_for_probe(queue):
            if gpu.uuid not in self._probing:
                self._probing.add(gpu.uuid)
                self._tasks.start(self._probe(gpu.uuid))

    async def _probe(self, uuid: str) -> None:
        result, error = await _run_probe(uuid)
        log.warning("The probe of suspect %s: %s", uuid, f"{result}; {error}" if error else result)
        await self._watcher.read_all()
        self._probing.remove(uuid)
        self._engine.post(ProbeEnded(uuid, result, error))


async def _run_probe(uuid: str) -> tuple[Probe, str | None]:
    environment, process = os.environ | {"CUDA_VISIBLE_DEVICES": uuid}, None
    try:
        process = await asyncio.create_subprocess_exec(
            *module_command(probe.__name__), env=environment, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await asyncio.wait_for(process.communicate(), _PROBE_SECS)
        report = msgspec.json.decode(output.strip().rpartition(b"\n")[2], type=probe.Report)
    except TimeoutError:
        return Probe.FAILED, f"it hung for {_PROBE_SECS} s"
    except (OSError, msgspec.DecodeError) as error:
        return Probe.UNCLEAR, f"it gave no report ({error})"
    finally:
        if process is not None and process.returncode is None:
            process.kill()
    return Probe(report["verdict"]), report["error"]
