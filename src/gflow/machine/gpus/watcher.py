"""Keeps the picture of the machine fresh: at each poll, and at once when a GPU is about to change hands."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from msgspec import structs

from gflow.machine import host
from gflow.machine.gpus.reading import Reading
from gflow.machine.gpus.sampler import Sampler
from gflow.model.gpus import Gpu, Machine, ProcessOnGpu

log = logging.getLogger(__name__)

_WAIT_SECS = 1.0
_FRESH_SECS = 1.0
_FIRST_RETRY_SECS = 0.5
_FIRST_RECHECK_SECS = 0.05
# These draw a desktop, and some open a compute context for it.
_DESKTOP = ("Xorg", "Xwayland", "gnome-shell", "gnome-remote-de", "gnome-control-c", "kwin_", "plasmashell", "nautilus")


class Watcher:
    def __init__(self, bare: Machine, declared_gpus: int | None, poll_secs: float, deadline_secs: float) -> None:
        self.machine = self._bare = bare
        self.on_change: Callable[[Machine], None] = lambda machine: None
        self.supervisors: Callable[[], Mapping[int, int]] = dict
        """Job ids, by the pids whose descendants they are."""
        self._declared, self._poll_secs, self._deadline_secs = declared_gpus, poll_secs, deadline_secs
        self._sampler = Sampler(deadline_secs)
        self.has_nvml = True
        self._has_answered = False
        self._answering = True
        self._read_at = 0.0
        self._next_poll_secs = poll_secs
        self._wake = asyncio.Event()
        self._requests: list[tuple[Collection[int] | None, asyncio.Future[None]]] = []

    async def first_reading(self) -> None:
        await self._read(None)

    async def run(self) -> None:
        try:
            while self.has_nvml:
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(0, self._read_at + self._next_poll_secs - time.monotonic())):
                        await self._wake.wait()
                self._wake.clear()
                requests, self._requests = self._requests, []
                wanted = {index for indices, _ in requests for index in indices or ()}
                due = time.monotonic() >= self._read_at + self._next_poll_secs
                try:
                    await self._read(None if due or not requests or not all(i for i, _ in requests) else wanted)
                except Exception as error:  # a watcher that ended in silence would leave the GPUs unread for good
                    log.exception("Reading the GPUs failed")
                    self._read_at = time.monotonic()
                    self._take(Reading(fault=f"reading the GPUs failed ({error!r})"), None)
                for _, done in requests:
                    done.set_result(None)
            for _, done in self._requests:  # made while it was still open whether there is NVML
                done.set_result(None)
        finally:
            self.close()

    def close(self) -> None:
        self._sampler.close()

    async def recheck(self, indices: Collection[int]) -> None:
        """Reads GPUs that a job has just left, and unless that was done lately, those the next job may add to them."""
        if not await self._request(indices if self._is_fresh() else None):
            self._mark_unknown(indices)
        elif self._answering and any(gpu.processes or gpu.fault for gpu in self.machine.gpus if gpu.index in indices):
            # The driver may list a process for a moment after its end, so the next polls come early.
            self._next_poll_secs = _FIRST_RECHECK_SECS
            self._wake.set()

    async def freshen(self) -> None:
        """Makes sure that no outsider has come since a reading that is no longer recent."""
        if not self._is_fresh() and not await self._request(None):
            self._mark_unknown([gpu.index for gpu in self.machine.gpus])

    def _is_fresh(self) -> bool:
        return time.monotonic() <= self._read_at + _FRESH_SECS

    async def _request(self, indices: Collection[int] | None) -> bool:
        """False if the reading is still to come."""
        if not self.has_nvml or not self._answering:
            return True
        done = asyncio.get_running_loop().create_future()
        self._requests.append((indices, done))
        self._wake.set()
        await asyncio.wait([done], timeout=_WAIT_SECS)
        return done.done() or not self.has_nvml

    async def _read(self, indices: Collection[int] | None) -> None:
        late = Reading(fault=f"NVML did not answer within {self._deadline_secs:g} s", unanswered=True)
        overdue = asyncio.get_running_loop().call_later(self._deadline_secs, self._take, late, None)
        try:
            reading = await self._sampler.read(indices)
        finally:
            overdue.cancel()
        if indices is None or reading.fault or reading.absent:
            self._read_at = time.monotonic()
            self._next_poll_secs = min(2 * self._next_poll_secs, self._poll_secs)
        self._take(reading, indices)

    def _take(self, reading: Reading, indices: Collection[int] | None) -> None:
        known = self.machine.gpus
        nothing_there = reading.no_driver or not (reading.gpus or reading.fault)
        # Only the first answer can rule NVML out: later, a library or driver that is gone is being replaced.
        if not self._has_answered and (reading.absent or (self._declared is not None and nothing_there)):
            self.has_nvml = False
            self._publish(self._without_nvml())
            return
        self._has_answered |= not reading.unanswered
        fault = "NVML's library is gone" if reading.absent else reading.fault
        if fault and self._answering:
            log.warning("GPU jobs wait: %s", fault)
            self._next_poll_secs = _FIRST_RETRY_SECS  # a passing fault must not idle the GPUs for a whole interval
        elif not fault and not self._answering:
            log.warning("NVML answers again")
        self._answering = not fault
        if fault:
            unknown = tuple(structs.replace(gpu, fault=fault, load=None) for gpu in known)
            self._publish(structs.replace(self.machine, gpus=unknown, fault=None if known else fault))
        elif indices is None:
            gpus = tuple(map(self._attributed, reading.gpus))
            self._publish(structs.replace(self._bare, gpus=gpus, unified_memory=reading.unified))
        else:
            fresh = {gpu.index: self._attributed(gpu) for gpu in reading.gpus}
            self._publish(structs.replace(self.machine, gpus=tuple(fresh.get(gpu.index, gpu) for gpu in known)))

    def _without_nvml(self) -> Machine:
        if self._declared is None and host.is_apple_silicon():
            return structs.replace(self._bare, gpus=(Gpu(0, "apple-gpu-0", "Apple silicon"),), unified_memory=True)
        gpus = (Gpu(index, f"declared-gpu-{index}", "declared") for index in range(self._declared or 0))
        return structs.replace(self._bare, gpus=tuple(gpus))

    def _attributed(self, gpu: Gpu) -> Gpu:
        if not gpu.processes:
            return gpu
        processes: list[ProcessOnGpu] = []
        supervisors = self.supervisors()
        for process in gpu.processes:
            name, ancestors = host.lineage(process.pid) or ("", None)
            if not name.startswith(_DESKTOP):
                job = next((supervisors[pid] for pid in ancestors or () if pid in supervisors), None)
                processes.append(structs.replace(process, outside=ancestors is not None and job is None, job=job))
        return structs.replace(gpu, processes=tuple(processes))

    def _mark_unknown(self, indices: Collection[int]) -> None:
        """Until the reading that was asked for comes."""
        fault = "NVML is slow to answer"
        gpus = (structs.replace(gpu, fault=fault) if gpu.index in indices else gpu for gpu in self.machine.gpus)
        self._publish(structs.replace(self.machine, gpus=tuple(gpus)))

    def _publish(self, machine: Machine) -> None:
        if machine != self.machine:
            self.machine = machine
            self.on_change(machine)
