"""The most GPUs that were ever in use at once. What is past cannot change, so only later runs are read again."""

import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from gflow.daemon.jobs.pacing import paced
from gflow.daemon.stats.sums import JobSums, Peaks
from gflow.store import digests, gpu_time
from gflow.store.database import Store

Owner = tuple[str | None, bool, str | None]
"""A user or None for all, whether the third part counts, and a project."""


class _Known(Struct):
    until: float = 0
    peaks: list[tuple[Owner, int]] = []


def _owners(key: tuple[str, str | None]) -> list[Owner]:
    user, project = key
    return [(None, False, None), (user, False, None), (None, True, project), (user, True, project)]


async def of_all_time(store: Store) -> dict[Owner, int]:
    known, now = store.setting(digests.PEAKS, _Known, _Known()), time.time()
    sums = defaultdict(JobSums, {owner: JobSums(peak_gpus=peak) for owner, peak in known.peaks})

    def steps() -> Iterator[None]:
        """Goes back in time, and keeps only the runs that could overlap those still to be read."""
        runs: list[gpu_time.GpuTime] = []
        for page, rest_ended_by in gpu_time.runs_since(store.connection, known.until, now):
            runs += (run for run in page if run.gpu_ids)
            peaks: Peaks[tuple[str, str | None]] = Peaks()
            peaks.add(((run.user, run.project), (run.start, run.end, run.gpu_ids)) for run in runs)
            yield from peaks.raise_in(lambda key: [sums[owner] for owner in _owners(key)])
            runs = [run for run in runs if run.start < rest_ended_by]
            yield

    async for _ in paced(steps()):
        pass
    found = {owner: tally.peak_gpus for owner, tally in sums.items()}
    digests.save_peaks(store, _Known(now, list(found.items())))
    return found
