"""Counts and usage statistics over the whole history, gathered a page at a time."""

import heapq
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from gflow.daemon.pacing import paced
from gflow.model.states import State
from gflow.store import rows, search, statistics
from gflow.store.database import Store

_PAGE = 500
_TOP_JOBS = 5
_RAN_TO_THE_END = (State.FINISHED, State.FAILED, State.TIMEOUT)


class Tally:
    """Sums over some jobs."""

    def __init__(self) -> None:
        self.states: Counter[str] = Counter()
        self.started = self.ran = self.with_gpus = self.gpus = self.peak_gpus = 0
        self.wait_secs = self.run_secs = self.gpu_secs = self.measured_gpu_secs = self.used_gpu_secs = 0.0
        self.longest: list[tuple[float, int, int]] = []
        """A heap of (seconds, negated id, GPUs), so that of equals the older job stays."""
        self._busy_until: dict[str, float] = {}

    def count(self, job: statistics.Facts, earlier: float, now: float) -> float | None:
        """Returns when its latest run ended, if it has one."""
        job_id, _, state, gpus, submitted, started, finished, _, _, measured = job
        self.states[state] += 1
        if gpus:
            self.with_gpus += 1
            self.gpus += gpus
        seconds, end = earlier, None
        if started is not None:
            end = max(started, now if state == State.RUNNING else finished or started)
            seconds += end - started
            self.started += 1
            self.wait_secs += max(0.0, started - submitted - earlier)
            if state in _RAN_TO_THE_END:
                self.ran += 1
                self.run_secs += seconds
        elif not earlier:
            return None
        self.gpu_secs += gpus * seconds
        if measured and "watched" in measured:
            measures = rows.decode_measured(measured)
            self.measured_gpu_secs += measures.watched_gpu_secs
            self.used_gpu_secs += measures.busy_gpu_secs
        if len(self.longest) < _TOP_JOBS:
            heapq.heappush(self.longest, (seconds, -job_id, gpus))
        elif seconds > self.longest[0][0]:
            heapq.heapreplace(self.longest, (seconds, -job_id, gpus))
        return end

    def occupy(self, gpus: list[str], start: float, end: float) -> None:
        """Runs must come in the order of their starts."""
        busy = self._busy_until
        for gpu in gpus:
            if busy.get(gpu, -1) < end:
                busy[gpu] = end
        if len(busy) > self.peak_gpus:
            self._busy_until = {gpu: until for gpu, until in busy.items() if until > start or gpu in gpus}
            self.peak_gpus = max(self.peak_gpus, len(self._busy_until))

    def absorb(self, part: "Tally") -> None:
        self.states += part.states
        for name in ("started", "ran", "with_gpus", "gpus", "wait_secs", "run_secs", "gpu_secs"):
            setattr(self, name, getattr(self, name) + getattr(part, name))
        self.measured_gpu_secs += part.measured_gpu_secs
        self.used_gpu_secs += part.used_gpu_secs
        self.peak_gpus = max(self.peak_gpus, part.peak_gpus)
        self.longest = sorted(self.longest + part.longest)[-_TOP_JOBS:]


class Usage(NamedTuple):
    total: Tally
    groups: dict[str | None, Tally]


class _Runs:
    """When GPUs were in use, packed as numbers: a million tuples would take 150 MB."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[Tally, str], int] = {}
        self._pages: list[array[float]] = []

    def add(self, runs: Iterable[tuple[float, float, Tally, str]]) -> None:
        kinds = self._kinds
        page = sorted((start, end, kinds.setdefault((tally, gpus), len(kinds))) for start, end, tally, gpus in runs)
        if page:
            self._pages.append(array("d", chain.from_iterable(page)))

    def in_order(self) -> Iterator[list[tuple[float, float, Tally, list[str]]]]:
        kinds = [(tally, gpus.split(",")) for tally, gpus in self._kinds]
        runs = heapq.merge(*(zip(*[iter(page)] * 3, strict=True) for page in self._pages))
        while page := [(start, end, *kinds[int(kind)]) for start, end, kind in islice(runs, _PAGE)]:
            yield page


async def survey(store: Store, user: str | None, since: float | None, by: statistics.By | None) -> Usage:
    """Running jobs count up to the moment of asking."""
    now, runs = time.time(), _Runs()
    groups: defaultdict[str | None, Tally] = defaultdict(Tally)
    wanted = search.Query(users=[] if user is None else [user], created_after=since)
    async for ids in paced(search.pages(store, wanted, _PAGE)):
        on_gpus = []
        for job in statistics.facts(store, ids, by):
            tally, start, gpu_ids = groups[job[1]], job[5], job[8]
            earlier = 0.0
            for run in rows.decode_runs(job[7]) if job[7] else ():
                earlier += run.end - run.start
                if run.gpus:
                    on_gpus.append((run.start, run.end, tally, ",".join(map(str, run.gpus))))
            end = tally.count(job, earlier, now)
            if gpu_ids and start is not None and end is not None:
                on_gpus.append((start, end, tally, gpu_ids))
        runs.add(on_gpus)
    total = Tally()
    async for page in paced(runs.in_order()):
        for start, end, tally, gpus in page:
            tally.occupy(gpus, start, end)
            if len(groups) > 1:
                total.occupy(gpus, start, end)
    async for tally in paced(groups.values()):
        total.absorb(tally)
    return Usage(total, dict(groups))


async def states_by_user(store: Store) -> dict[str, Counter[State]]:
    users: defaultdict[str, Counter[State]] = defaultdict(Counter)
    async for page in paced(statistics.counts(store)):
        for user, state, count in page:
            users[user][state] += count
    return dict(users)
