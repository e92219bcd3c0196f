"""The scheduler's state: the live jobs, their indexes, and the only transitions that may change them.

A Queued job is at a gate, on a timer, sent to a cluster, or else ready for each place where it may run. A held job is
at most at its gate. A Running job is a tenant, or sent. An ended job is gone from here, and lives in the store.
"""

from collections.abc import Iterable, Sequence
from random import Random

from msgspec import Struct, field, structs

from gflow.model.gpus import Machine
from gflow.model.history import History
from gflow.model.job import ANYWHERE, LOCAL, REMOTE, After, Job, PastRun, Remote, Spec, Stop, Task
from gflow.model.measures import AlertKind
from gflow.model.rules import Controls, Policy, Turns, Usage
from gflow.model.states import State
from gflow.scheduler import fair_share, seniority, topology
from gflow.scheduler.demand import Tenant, could_fit, tenant_of
from gflow.scheduler.events import Launch, Move, Outcome, Terminate
from gflow.scheduler.gates import Gate, Gates, Verdict
from gflow.scheduler.ledger import Ledger
from gflow.scheduler.outbound import Outbound
from gflow.scheduler.ready import Factor, Ready
from gflow.scheduler.timers import Timers


class Saved(Struct):
    """All that the scheduler needs to go on after a restart."""

    jobs: Iterable[Job] = ()
    next_id: int = 1
    controls: Controls = Controls()
    usage: dict[str, Usage] = field(default_factory=dict)
    turns: Turns = Turns()


class Sighting(Struct, frozen=True):
    """A run as it was last observed."""

    at: float
    idle_since: dict[int, float]
    alerts: frozenset[AlertKind] = frozenset()


class Books:
    def __init__(self, policy: Policy, machine: Machine, history: History, saved: Saved, now: float) -> None:
        self.policy, self.machine, self.history = policy, machine, history
        self.controls, self.usage, self.turns = saved.controls, dict(saved.usage), saved.turns
        self.next_id = saved.next_id
        self.ignored: set[tuple[int, int]] = set()
        self.sightings: dict[tuple[int, int], Sighting] = {}
        self.is_shutting_down = False
        self.random = Random(now)
        self.out = Outcome()

        self.jobs: dict[int, Job] = {}
        self.tenants: dict[int, Tenant] = {}
        self.ready = Ready(policy, self.jobs)
        self.sent: dict[int, Job] = {}
        self.outbound = {cluster.name: Outbound(cluster, policy, self.jobs) for cluster in policy.clusters}
        self.timers = Timers()
        self.gates = Gates(self)
        self.ledger = Ledger(policy.quotas, self.controls.quotas)

        for job in saved.jobs:
            self.jobs[job.id] = job
            self.gates.born(job)
        for job in self.jobs.values():
            self._file(job, now)
        self.settle(now)

    # History, with what the event in hand has changed so far laid over it.

    def job(self, job_id: int) -> Job | None:
        return self.jobs.get(job_id) or self.out.jobs.get(job_id) or self.history.job(job_id)

    def sweep_failures(self, sweep: int) -> Sequence[int]:
        changed = self.out.jobs
        return [job_id for job_id in self.history.sweep_failures(sweep) if job_id not in changed] + [
            job.id
            for job in changed.values()
            if job.sweep == sweep and job.replaced_by is None
            if not job.is_live and job.state is not State.FINISHED
        ]

    def cancelled_by(self, dependency: int) -> Sequence[Job]:
        return self.history.cancelled_by(dependency)

    def group_members(self, group: str) -> Sequence[Job]:
        return [self.jobs.get(job.id, job) for job in self.history.group_members(group)]

    def group_owner(self, group: str) -> int | None:
        return self.history.group_owner(group)

    def array_tasks(self, sweep: int) -> dict[int, int]:
        return self.history.array_tasks(sweep)

    def live_namesakes(self, user: str, name: bytes | None) -> Sequence[int]:
        return self.history.live_namesakes(user, name)

    @property
    def starts_nothing(self) -> bool:
        return self.controls.draining or self.is_shutting_down

    def factors(self, now: float) -> Factor:
        return fair_share.factors(self.usage, self.tenants.values(), self.policy, now)

    # Transitions.

    def save(self, job: Job) -> None:
        self.out.jobs[job.id] = job

    def set_controls(self, **changes: object) -> None:
        self.controls = self.out.controls = structs.replace(self.controls, **changes)
        self.ledger.override(self.controls.quotas)

    def set_turns(self, turns: Turns) -> None:
        if turns is not self.turns and turns != self.turns:
            self.turns = self.out.turns = turns

    def add(self, jobs: Sequence[Job], now: float, replacing: Sequence[Job | None] = ()) -> None:
        """Takes in new jobs. Each may take the place of an ended one in its sweep."""
        for position, job in enumerate(jobs):
            self.jobs[job.id] = job
            self.save(job)
            self.out.moves.append(Move(job, None, job.state))
            old = replacing[position] if replacing else None
            if old is not None:
                old.replaced_by = job.id
                self.save(old)
            self.gates.born(job, old.id if old else None)
        self.next_id = jobs[-1].id + 1
        for job in jobs:
            self._file(job, now)

    def edit(
        self,
        job: Job,
        now: float,
        spec: Spec | None = None,
        task: Task | None = None,
        state: State | None = None,
    ) -> None:
        if job.is_live:
            self._unfile(job)
        if state is not None:
            self.out.moves.append(Move(job, job.state, state))
        if spec is not None:
            self.out.respecified.add(job.id)
        job.spec, job.task, job.state = spec or job.spec, task or job.task, state or job.state
        if job.is_live:
            self._file(job, now)
        self.save(job)

    def start(self, job: Job, gpus: tuple[int, ...], fills_for: int | None, now: float) -> None:
        job.backend, job.run, job.error = LOCAL, job.run + 1, None
        job.gpu_ids, job.started_at, job.fills_for = gpus, now, fills_for
        if job.spec.cpus:
            taken = (core for tenant in self.tenants.values() for core in tenant.job.cpu_ids or ())
            job.cpu_ids = topology.choose_cores(self.machine, taken, gpus, job.spec.cpus)
        self.edit(job, now, state=State.RUNNING)
        self.gates.started(job)
        self.out.effects.append(Launch(job.id, gpus))

    def send(self, job: Job, cluster: str, now: float) -> None:
        self._unfile(job)
        job.backend, job.run, job.remote, job.error = REMOTE, job.run + 1, Remote(cluster, now), None
        self._file(job, now)
        self.save(job)
        self.out.effects.append(Launch(job.id))

    def stop(self, job: Job, cause: Stop, now: float) -> None:
        if job.stop is None:
            self.out.effects.append(Terminate(job.id))
        job.stop = cause
        self.edit(job, now)

    def requeue(self, job: Job, ran_until: float | None, now: float) -> None:
        self._unfile(job)
        if ran_until is not None:
            end = (job.started_at or ran_until) + self._charge(job, ran_until, now)
            self._note_run(job, end, requeued=job.stop is not Stop.PREEMPT)
        self.gates.unstarted(job)
        self._queue_again(job, now)

    def revive(self, job: Job, now: float) -> None:
        """An ended job is queued again under its own id."""
        if job.started_at is not None:
            self._note_run(job, job.finished_at or now, requeued=True)
        job.finished_at = job.exit_code = job.signal = job.failed_dependency = None
        self.jobs[job.id] = job
        self.out.revived.append(job.id)
        self.gates.revived(job)
        self._queue_again(job, now)

    def _note_run(self, job: Job, end: float, requeued: bool) -> None:
        job.preempted_runs += (PastRun(job.started_at or end, end, job.gpu_ids or (), requeued),)

    def _queue_again(self, job: Job, now: float) -> None:
        if job.state is not State.QUEUED:
            self.out.moves.append(Move(job, job.state, State.QUEUED))
        job.gpu_ids = job.cpu_ids = job.started_at = job.stop = job.fills_for = None
        job.state, job.remote, job.measured, job.error = State.QUEUED, None, None, None
        self._file(job, now)
        self.save(job)

    def end(self, job: Job, state: State, at: float, now: float) -> None:
        self._unfile(job)
        del self.jobs[job.id]
        self._charge(job, at, now)
        self.out.moves.append(Move(job, job.state, state))
        job.state, job.finished_at, job.stop = state, max(at, job.started_at or at), None
        self.save(job)
        self.gates.ended(job)

    def settle(self, now: float) -> None:
        """Follows up on gates that opened or broke, which may break further ones, without recursion."""
        while gate := self.gates.take_moved():
            verdict = gate.verdict
            if verdict is Verdict.MET:
                may_reopen = any(d.sweep or d.after is After.STARTED for d in gate.dependencies)
                not_before = self._end_of_delays(gate) if may_reopen else 0
                for job in list(gate.jobs.values()):
                    self.gates.leave(job)
                    if not_before > max(now, job.begin_at or 0):
                        job.begin_at = not_before
                    if may_reopen:
                        job.dependencies_met = True
                        self.save(job)
                    self._line_up(job, now)
            elif verdict is Verdict.BROKEN and gate.jobs:
                self._cancel_at(gate, now)

    def ring_timers(self, now: float) -> None:
        for job_id in self.timers.pop_due(now):
            self._line_up(self.jobs[job_id], now)

    def refile_roaming(self, now: float) -> None:
        """The machine is another, so jobs that may run anywhere may now fit on it, or no longer."""
        for job in [job for job in self.jobs.values() if job.spec.cluster == ANYWHERE and not job.is_placed]:
            self._unfile(job)
            self._file(job, now)

    def _end_of_delays(self, gate: Gate) -> float:
        delayed = [d for d in self.gates.unmet(gate, Verdict.MET) if d.delay or gate.any]
        ends = []
        for dependency in delayed:
            job = self.job(dependency.job) if dependency.delay else None
            ends.append(0 if job is None else (job.started_at or job.finished_at or 0) + dependency.delay)
        return (min if gate.any else max)(ends, default=0)

    def _cancel_at(self, gate: Gate, now: float) -> None:
        dependency, culprit = self.gates.culprit(gate)
        result = "succeeded" if dependency.after is After.NOT_OK else "did not succeed"
        subject = f"sweep {culprit}" if dependency.sweep and dependency.after is After.NOT_OK else f"job {culprit}"
        for job in [job for job in gate.jobs.values() if job.state is State.QUEUED and job.spec.auto_cancel]:
            job.failed_dependency = culprit
            job.error = f"its dependency {dependency} cannot be met: {subject} {result}"
            self.end(job, State.CANCELLED, now, now)

    def _charge(self, job: Job, until: float, now: float) -> float:
        if job.started_at is None:
            return 0
        seconds = max(0.0, until - job.started_at)
        if seconds and job.gpu_ids:
            user = job.spec.user
            usage = fair_share.charged(self.usage.get(user), seconds * len(job.gpu_ids), self.policy, now)
            self.usage[user] = self.out.usage[user] = usage
        self.set_turns(seniority.charged(self.turns, job, seconds, len(self.machine.gpus)))
        return seconds

    def _file(self, job: Job, now: float) -> None:
        self.ledger.count(job, 1)
        if job.remote is not None:
            self.sent[job.id] = job
            if outbound := self.outbound.get(job.remote.cluster):
                outbound.sent.add(job.id)
        elif job.state is State.RUNNING:
            assert job.gpu_ids is not None
            assert job.started_at is not None
            tenant = tenant_of(job, self.policy, job.gpu_ids, job.started_at)
            if job.stop is not None:
                tenant = tenant._replace(end=min(tenant.end, now + tenant.shape.grace))
            self.tenants[job.id] = tenant
        elif job.spec.dependencies and not job.dependencies_met:
            self.gates.enter(job)
        else:
            self._line_up(job, now)

    def _line_up(self, job: Job, now: float) -> None:
        if job.state is not State.QUEUED:
            return
        if job.begin_at is not None and job.begin_at > now:
            self.timers.add(job.id, job.begin_at)
        elif job.spec.cluster is None:
            self.ready.add(job)
        else:
            ways_out = [outbound for outbound in self.outbound.values() if outbound.takes(job)]
            here = job.spec.cluster == ANYWHERE and (could_fit(job.spec, self.machine) or not ways_out)
            if here and job.spec.nodes == 1:
                self.ready.add(job)
            for outbound in ways_out:
                outbound.add(job, here, now)

    def _unfile(self, job: Job) -> None:
        self.ledger.count(job, -1)
        self.tenants.pop(job.id, None)
        self.ready.discard(job)
        self.timers.discard(job.id)
        self.gates.leave(job)
        if job.spec.cluster is not None:
            self.sent.pop(job.id, None)
            for outbound in self.outbound.values():
                outbound.discard(job)

    def check(self) -> None:
        """Recomputes every index from the jobs."""
        self.ready.check()
        self.gates.check(self.jobs)
        self.ledger.check(self.jobs)
        places = 0
        for job in self.jobs.values():
            assert job.is_live
            assert job.id < self.next_id
            gate = self.gates.of(job.id)
            lined_up = (job.id in self.ready) + (job.id in self.timers)
            waits = job.state is State.QUEUED and gate is None and job.remote is None
            assert lined_up == waits or (waits and not lined_up and job.spec.cluster is not None)
            for name, outbound in self.outbound.items():
                assert (job.id in outbound) == (waits and job.id not in self.timers and outbound.takes(job))
                assert (job.id in outbound.sent) == (job.remote is not None and job.remote.cluster == name)
            assert (job.id in self.sent) == (job.remote is not None)
            assert (job.id in self.tenants) == (job.state is State.RUNNING and job.remote is None)
            if gate is not None:
                assert job.state is not State.RUNNING
                doomed = job.state is State.QUEUED and job.spec.auto_cancel
                assert not (doomed and gate.verdict is Verdict.BROKEN)
            places += lined_up + (job.id in self.tenants)
        assert places == len(self.ready) + len(self.timers) + len(self.tenants)
        assert self.sent.keys() <= self.jobs.keys()
        for outbound in self.outbound.values():
            outbound.ready.check()
        pinned = [core for tenant in self.tenants.values() for core in tenant.job.cpu_ids or ()]
        assert len(pinned) == len(set(pinned))
        holders: dict[int, list[Tenant]] = {}
        for tenant in self.tenants.values():
            assert tenant.gpus == tenant.job.gpu_ids
            assert len(set(tenant.gpus)) == tenant.job.spec.gpus
            for index in tenant.gpus:
                holders.setdefault(index, []).append(tenant)
        assert all(len(on) == 1 or all(tenant.shape.shared for tenant in on) for on in holders.values())
