"""Dependencies, as counters.

Jobs that share a list of dependencies wait at one gate. A gate counts how many of its dependencies are
met and how many can no longer be. Each job or sweep that a gate depends on has a watch, which tells its
gates when it moves. So an array that depends on a sweep costs one link, whatever their sizes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum

from gflow.model.history import History
from gflow.model.job import After, Dependency, Job
from gflow.model.states import State

Target = tuple[int, bool]
"""An id, and whether it stands for a whole sweep."""


class Verdict(IntEnum):
    PENDING = 0
    MET = 1
    BROKEN = 2


_PENDING, _MET, _BROKEN = Verdict
_VERDICTS = {
    # Whether the target is live, and whether it has a failure.
    (True, False): {After.OK: _PENDING, After.ANY: _PENDING, After.NOT_OK: _PENDING, After.STARTED: _PENDING},
    (True, True): {After.OK: _BROKEN, After.ANY: _PENDING, After.NOT_OK: _PENDING, After.STARTED: _PENDING},
    (False, False): {After.OK: _MET, After.ANY: _MET, After.NOT_OK: _BROKEN, After.STARTED: _MET},
    (False, True): {After.OK: _BROKEN, After.ANY: _MET, After.NOT_OK: _MET, After.STARTED: _MET},
}
_BEGUN = _VERDICTS[True, False] | {After.STARTED: _MET}
"""For a live job that has started at least once."""


class _Watch:
    __slots__ = ("failures", "gates", "verdicts")

    def __init__(self, live: bool, failures: Sequence[int]) -> None:
        self.failures = dict.fromkeys(failures)
        self.verdicts = _VERDICTS[live, bool(failures)]
        self.gates: dict[Gate, list[After]] = {}


class Gate:
    __slots__ = ("any", "counts", "dependencies", "jobs")

    def __init__(self, dependencies: tuple[Dependency, ...], any_one: bool) -> None:
        self.dependencies, self.any = dependencies, any_one
        self.counts = [0, 0, 0]
        """Of its dependencies, by verdict."""
        self.jobs: dict[int, Job] = {}

    @property
    def verdict(self) -> Verdict:
        pending, met, broken = self.counts
        if self.any:
            return _MET if met else _PENDING if pending else _BROKEN
        return _BROKEN if broken else _PENDING if pending else _MET


class Gates:
    def __init__(self, past: History) -> None:
        self._past = past
        self._live_in_sweep: dict[int, int] = {}
        self._watches: dict[Target, _Watch] = {}
        # Keyed by identity: the tasks of a submission share one tuple, and hashing it would cost its length.
        self._gates: dict[tuple[int, bool], Gate] = {}
        self._gate_of: dict[int, Gate] = {}
        self._moved: dict[Gate, None] = {}

    def of(self, job_id: int) -> Gate | None:
        return self._gate_of.get(job_id)

    def born(self, job: Job, replaces: int | None = None) -> None:
        """A job is live from now on, perhaps in the place of an ended member of its sweep."""
        self._live_in_sweep[job.sweep] = self._live_in_sweep.get(job.sweep, 0) + 1
        if watch := self._watches.get((job.sweep, True)):
            self._change(watch, live=True, mended=replaces)

    def started(self, job: Job) -> None:
        if watch := self._watches.get((job.id, False)):
            self._judge(watch, _BEGUN)

    def revived(self, job: Job) -> None:
        self.born(job, replaces=job.id)
        if watch := self._watches.get((job.id, False)):
            watch.failures.clear()
            self._judge(watch, _BEGUN if job.preempted_runs else _VERDICTS[True, False])

    def unstarted(self, job: Job) -> None:
        """Its launch came to nothing."""
        if not job.preempted_runs and (watch := self._watches.get((job.id, False))):
            self._judge(watch, _VERDICTS[True, False])

    def ended(self, job: Job) -> None:
        failed = job.id if job.state is not State.FINISHED and job.replaced_by is None else None
        self._live_in_sweep[job.sweep] -= 1
        if not self._live_in_sweep[job.sweep]:
            del self._live_in_sweep[job.sweep]
        for target, live in (((job.id, False), False), ((job.sweep, True), job.sweep in self._live_in_sweep)):
            if watch := self._watches.get(target):
                self._change(watch, live=live, failed=failed)

    def enter(self, job: Job) -> None:
        """Puts a waiting job at its gate, which `take_moved` will report even if it stands open."""
        dependencies, any_one = job.spec.dependencies, job.spec.any_dependency
        gate = self._gates.get((id(dependencies), any_one))
        if gate is None:
            gate = self._gates[id(dependencies), any_one] = Gate(dependencies, any_one)
            for dependency in dependencies:
                watch = self._watch(dependency)
                watch.gates.setdefault(gate, []).append(dependency.after)
                gate.counts[watch.verdicts[dependency.after]] += 1
        gate.jobs[job.id] = job
        self._gate_of[job.id] = gate
        if gate.verdict is not _PENDING:
            self._moved[gate] = None

    def leave(self, job: Job) -> None:
        gate = self._gate_of.pop(job.id, None)
        if gate is None:
            return
        del gate.jobs[job.id]
        if not gate.jobs:
            del self._gates[id(gate.dependencies), gate.any]
            for target in {(dependency.job, dependency.sweep) for dependency in gate.dependencies}:
                del self._watches[target].gates[gate]
                if not self._watches[target].gates:
                    del self._watches[target]

    @property
    def has_moved(self) -> bool:
        return bool(self._moved)

    def take_moved(self) -> Gate | None:
        """A gate that has opened or broken since it was last looked at."""
        return self._moved.popitem()[0] if self._moved else None

    def waiting_for(self, job_id: int) -> list[Gate]:
        watch = self._watches.get((job_id, False))
        return list(watch.gates) if watch else []

    def unmet(self, gate: Gate, verdict: Verdict) -> Iterator[Dependency]:
        return (d for d in gate.dependencies if self._watches[d.job, d.sweep].verdicts[d.after] is verdict)

    def culprit(self, gate: Gate) -> tuple[Dependency, int]:
        """The dependency that broke a gate, and the job to blame."""
        broken = list(self.unmet(gate, _BROKEN))
        dependency = broken[-1] if gate.any else broken[0]
        return dependency, next(iter(self._watches[dependency.job, dependency.sweep].failures), dependency.job)

    def downstream(self, *targets: Target) -> set[Target]:
        """These jobs and sweeps, and all that wait for them, however indirectly."""
        found, frontier = set(targets), list(targets)
        seen: set[Gate] = set()
        while frontier:
            watch = self._watches.get(frontier.pop())
            for gate in watch.gates.keys() - seen if watch else ():
                seen.add(gate)
                waiting = {target for job in gate.jobs.values() for target in ((job.id, False), (job.sweep, True))}
                frontier += waiting - found
                found |= waiting
        return found

    def _watch(self, dependency: Dependency) -> _Watch:
        target = (dependency.job, dependency.sweep)
        if target not in self._watches:
            self._watches[target] = self._look_up(*target)
        return self._watches[target]

    def _look_up(self, job_id: int, sweep: bool) -> _Watch:
        if sweep:
            return _Watch(job_id in self._live_in_sweep, self._past.sweep_failures(job_id))
        job = self._past.job(job_id)
        if job is not None and (job.is_live or job.state is State.FINISHED):
            watch = _Watch(job.is_live, ())
            if job.is_live and (job.started_at is not None or job.preempted_runs):
                watch.verdicts = _BEGUN
            return watch
        return _Watch(False, (job_id,))

    def _change(self, watch: _Watch, live: bool, failed: int | None = None, mended: int | None = None) -> None:
        if failed is not None:
            watch.failures[failed] = None
        if mended is not None:
            watch.failures.pop(mended, None)
        self._judge(watch, _VERDICTS[live, bool(watch.failures)])

    def _judge(self, watch: _Watch, now: dict[After, Verdict]) -> None:
        before = watch.verdicts
        if now is before:
            return
        watch.verdicts = now
        for gate, kinds in watch.gates.items():
            for after in kinds:
                gate.counts[before[after]] -= 1
                gate.counts[now[after]] += 1
            if gate.verdict is not _PENDING:
                self._moved[gate] = None

    def check(self, jobs: dict[int, Job]) -> None:
        assert not self._moved
        assert self._live_in_sweep == Counter(job.sweep for job in jobs.values())
        assert self._gate_of == {job_id: gate for gate in self._gates.values() for job_id in gate.jobs}
        watched = set()
        for gate in self._gates.values():
            assert gate.jobs
            assert gate.verdict is not _MET
            assert all(jobs[job.id] is job for job in gate.jobs.values())
            assert all(job.spec.dependencies == gate.dependencies for job in gate.jobs.values())
            verdicts = Counter(self._look_up(d.job, d.sweep).verdicts[d.after] for d in gate.dependencies)
            assert gate.counts == [verdicts[verdict] for verdict in Verdict]
            watched |= {(d.job, d.sweep) for d in gate.dependencies}
        assert watched == self._watches.keys()
