"""Why a job waits, worked out on request by the code that decides."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from math import inf
from typing import NamedTuple

from gflow.model.job import Job, Spec
from gflow.model.references import format_ids
from gflow.model.states import State
from gflow.model.units import format_memory, format_span, plural
from gflow.scheduler import site
from gflow.scheduler.books import Books
from gflow.scheduler.demand import Shape, Size, demand_of
from gflow.scheduler.forecast import Forecast
from gflow.scheduler.gates import Gate, Verdict
from gflow.scheduler.plan import Plan
from gflow.scheduler.planner import make_plan
from gflow.scheduler.room import Lack


class Wait(NamedTuple):
    rule: str
    """`held`, `begin_time`, `dependency`, `preemption`, `starting`, `cluster`, or the value of a `Lack`."""
    cause: str
    """Who or what is in the way."""
    remedy: str | None = None


def _jobs(ids: Iterable[int]) -> str:
    listed = sorted(set(ids))
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"job{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed[:8]))}{more}"


def _gpus_are(indices: Iterable[int]) -> str:
    listed = set(indices)
    return f"GPU {format_ids(listed)} is" if len(listed) == 1 else f"GPUs {format_ids(listed)} are"


class Explainer:
    """Valid until the next event."""

    def __init__(self, books: Books, now: float) -> None:
        self._books, self.now = books, now
        self._known: dict[tuple[Shape, Size], Wait] = {}
        self._last: tuple[Spec, Shape, Size, Wait] | None = None

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self._books, self.now, find_hold=True)

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self._books, self.now)

    def estimated_start(self, job: Job) -> float | None:
        return self._forecast.start_of(job.id) if job.state is State.QUEUED else None

    def position(self, job: Job) -> int | None:
        """Its place, from 1, among the jobs that wait for resources."""
        books = self._books
        if job.id not in books.ready:
            return None
        factor = books.factors(self.now)
        ahead = books.ready.count_ahead(job, factor)
        kept = [books.jobs[turn.job] for turn in books.turns.kept if turn.job in books.ready]
        rivals = [other for other in kept if other.spec.priority == job.spec.priority]
        if job in rivals:
            return books.ready.count_above(job.spec.priority) + rivals.index(job) + 1
        return ahead + sum(books.ready.count_ahead(other, factor) > ahead for other in rivals) + 1

    def wait(self, job: Job) -> Wait:
        """For a job that is Queued or held."""
        if job.state is State.HOLD:
            return Wait("held", "it is on hold", f"gjob release {job.id} puts it back in the queue")
        if job.begin_at is not None and job.begin_at > self.now:
            left = format_span(job.begin_at - self.now)
            if job.error is not None:
                return Wait("begin_time", f"{job.error}; it is tried again in {left}")
            return Wait("begin_time", f"its begin time is {left} away")
        if gate := self._books.gates.of(job.id):
            return self._at_gate(job, gate)
        if job.spec.cluster is not None and job.id not in self._books.ready:
            return self._for_cluster(job)
        plan = self.plan
        if job.id in plan.claims:
            leaving = [tenant.job.id for tenant in self._books.tenants.values() if tenant.job.stop]
            return Wait("preemption", f"it starts as soon as {_jobs(leaving or (v.id for v in plan.victims))} stopped")
        if self._last is None or self._last[0] is not job.spec:  # a sweep's tasks come in a row
            shape, size = demand = demand_of(job.spec, self._books.policy)
            if demand not in self._known:
                self._known[demand] = self._for_lack(plan.lack(shape, size), shape, size)
            self._last = job.spec, shape, size, self._known[demand]
        _, shape, size, wait = self._last
        if plan.hold is not None and plan.hold.job is job:
            if wait.rule in ("hold", "starting"):
                wait = self._for_gpus(shape, size)
            return Wait(wait.rule, f"{wait.cause}; what comes free is held for it", wait.remedy)
        return wait

    def _for_cluster(self, job: Job) -> Wait:
        books, remote = self._books, job.remote
        if remote is not None:
            fault = (outbound := books.outbound.get(remote.cluster)) and outbound.fault
            if job.stop is not None:
                cause = f"its cancellation is on the way to cluster {remote.cluster}"
            elif remote.id is None:
                cause = f"it is being sent to cluster {remote.cluster}"
            else:
                cause = f"it is job {remote.id} in the queue of cluster {remote.cluster}"
                cause += f", which gives the reason {remote.reason}" if remote.reason else ""
            return Wait("cluster", cause + (f"; the cluster does not answer ({fault})" if fault else ""))
        ways_out = [outbound for outbound in books.outbound.values() if job.id in outbound]
        if not ways_out:
            return Wait("cluster", "its cluster is no longer configured", f"gjob update {job.id} --cluster NAME")
        shape = demand_of(job.spec, books.policy)[0]
        if books.starts_nothing:
            return self._for_lack(Lack.DRAIN, shape, Size(0, 0, 0))
        if books.ledger.blocks(shape, self.plan.planned):
            lack = Lack.GROUP if books.ledger.group_is_full(shape, self.plan.planned) else Lack.QUOTA
            return self._for_lack(lack, shape, Size(0, 0, 0))
        causes = (
            f"cluster {out.cluster.name} does not answer ({out.fault})"
            if out.fault
            else f"cluster {out.cluster.name} has {plural(len(out.sent), 'job')} from here, the most at once (max_jobs)"
            for out in ways_out
        )
        return Wait("cluster", ", and ".join(causes))

    def _at_gate(self, job: Job, gate: Gate) -> Wait:
        gates = self._books.gates
        if gate.verdict is Verdict.BROKEN:
            dependency, culprit = gates.culprit(gate)
            remedy = f"give it other dependencies with gjob update {job.id} --depends-on, or cancel it"
            return Wait("dependency", f"its dependency {dependency} cannot be met, because of job {culprit}", remedy)
        pending = [str(dependency) for dependency in islice(gates.unmet(gate, Verdict.PENDING), 8)]
        count = gate.counts[Verdict.PENDING]
        more = f" and {count - len(pending)} more" if count > len(pending) else ""
        return Wait(
            "dependency",
            f"it depends on {'one of ' if gate.any and count > 1 else ''}{', '.join(pending)}{more}",
        )

    def _for_lack(self, lack: Lack | None, shape: Shape, size: Size) -> Wait:
        books, room = self._books, self.plan.room
        match lack:
            case Lack.DRAIN if books.is_shutting_down:
                return Wait("drain", "the machine or the daemon is shutting down")
            case Lack.DRAIN:
                return Wait("drain", "the queue is draining", "gctl resume lets jobs start again")
            case Lack.MEMORY:
                users = [t.job.id for t in room.tenants if room.site.host_memory(t.shape, t.size)]
                cause = (
                    f"it needs {format_memory(room.site.host_memory(shape, size))} of memory and"
                    f" {format_memory(max(0, room.free_mb))} is free"
                )
                return Wait(
                    "memory",
                    cause + (f"; the rest is claimed by {_jobs(users)}" if users else ""),
                    "a lower --memory",
                )
            case Lack.CPUS:
                users = [tenant.job.id for tenant in room.tenants if tenant.shape.cpus]
                free = max(0, room.free_cpus)
                cause = f"it needs {plural(shape.cpus, 'CPU')} and {free} {'is' if free == 1 else 'are'} free"
                return Wait(
                    "cpus", cause + (f"; the rest is claimed by {_jobs(users)}" if users else ""), "fewer --cpus"
                )
            case Lack.GROUP:
                cause = f"its group may run {plural(shape.group_limit or 0, 'job')} at once"
                placed = (*(tenant.job for tenant in room.tenants), *books.sent.values())
                running = [job.id for job in placed if job.spec.group == shape.group]
                remedy = f"gctl set-limit {shape.group} N raises the limit"
                return Wait("group", cause + (f", and runs {_jobs(running)}" if running else ""), remedy)
            case Lack.QUOTA:
                return self._for_quota(shape)
            case Lack.CPU_SLOT:
                cause = f"{books.policy.max_cpu_jobs} jobs without a GPU are running, the most at once"
                return Wait("cpu_slot", cause, "limits.max_cpu_jobs sets that number")
            case Lack.GPUS:
                return self._for_gpus(shape, size)
            case Lack.RESERVATION:
                return self._for_reservation(shape, size)
            case Lack.HOLD:
                return self._for_hold(shape, size)
            case None:
                return Wait("starting", "it is about to start")

    def _for_quota(self, shape: Shape) -> Wait:
        ledger = self._books.ledger
        subject = ledger.quota_in_the_way(shape, self.plan.planned)
        assert subject is not None
        scope, name = subject
        caps, jobs = ledger.caps(subject), ledger.running_jobs.get(subject, 0)
        if jobs >= caps.running_jobs or caps.running_gpus == inf:
            use = f"may run {plural(int(caps.running_jobs), 'job')} at once and runs {jobs}"
        else:
            use = (
                f"may use {plural(int(caps.running_gpus), 'GPU')} at once and uses"
                f" {ledger.running_gpus.get(subject, 0)}, and this job needs {shape.gpus}"
            )
        never = shape.gpus > caps.running_gpus or not caps.running_jobs
        remedy = (
            "it can never start unless gctl quota set raises the quota" if never else "gctl quota set raises the quota"
        )
        return Wait("quota", f"the quota of {scope} '{name}' is reached: it {use}", remedy)

    def _for_gpus(self, shape: Shape, size: Size) -> Wait:
        books, room = self._books, self.plan.room
        if books.machine.fault:
            return Wait(
                "gpus",
                f"the GPUs cannot be read: {books.machine.fault}",
                "an administrator must mend the driver",
            )
        free = room.candidates(shape, size)
        on_gpu = site.occupants(books)
        causes: dict[str, list[int]] = {}
        remedy = None
        for gpu in books.machine.gpus:
            if gpu.index in free:
                continue
            if gpu.fault:
                cause = f"unreadable ({gpu.fault})"
            elif gpu.index not in room.site.order:
                cause, remedy = "not in the allowed set", "gctl set-gpus allows more GPUs"
            elif not room.site.is_model(gpu.index, shape.gpu_model):
                cause = f"not of model {shape.gpu_model}"
            elif intruders := site.trespassers(books, gpu):
                cause, remedy = f"used without leave by {_jobs(intruders)}", "cancel that job"
            elif gpu.index in on_gpu:
                cause = ""
            elif pids := [str(process.pid) for process in site.outsiders(books, gpu, False)]:
                cause = f"used by an outside process (pid {', '.join(pids)})"
                remedy = "end the outside process, or exempt it with gctl gpu-process ignore"
            else:
                cause = "short of memory for it" if gpu.index in room.open else "promised to another job"
            causes.setdefault(cause, []).append(gpu.index)
        if busy := causes.pop("", None):
            causes = {f"used by {_jobs(t.job.id for index in busy for t in on_gpu[index])}": busy, **causes}
        memory = f" with {format_memory(size.gpu_memory_mb)} to spare" if size.gpu_memory_mb else ""
        have = f"{len(free) or 'none'} {'are' if len(free) > 1 else 'is'} free"
        need = f"it needs {plural(shape.gpus, 'GPU')}{memory} and {have}"
        if shape.gpus > len(books.machine.gpus):
            return Wait("gpus", f"{need}: the machine now has {len(books.machine.gpus)}", "fewer --gpus")
        return Wait(
            "gpus",
            f"{need}: " + ", ".join(f"{_gpus_are(on)} {cause}" for cause, on in causes.items()),
            remedy,
        )

    def _for_reservation(self, shape: Shape, size: Size) -> Wait:
        theirs = [r for r in self.plan.room.reservations_ahead(shape, size) if r.user != shape.user]
        parts = []
        for reservation in theirs[:3]:
            what = _gpus_are(reservation.indices) if reservation.indices else plural(reservation.count, "GPU")
            verb = "" if reservation.indices else " is" if reservation.count == 1 else " are"
            when = (
                f"for another {format_span(reservation.end - self.now)}"
                if reservation.start <= self.now
                else f"in {format_span(reservation.start - self.now)}"
            )
            parts.append(f"{what}{verb} reserved for {reservation.user} {when} (reservation {reservation.id})")
        if running := [tenant.job.id for tenant in self.plan.room.tenants if tenant.gpus]:
            parts.append(f"and others are used by {_jobs(running)}")
        gap = theirs[0].start - self.now - shape.grace
        return Wait("reservation", ", ".join(parts), f"a --time under {format_span(gap)}" if gap > 0 else None)

    def _for_hold(self, shape: Shape, size: Size) -> Wait:
        hold, room = self.plan.hold, self.plan.room
        assert hold is not None
        if self.plan.quota_is_held(shape):
            what = "the rest of its quota or group limit is"
        elif hold.holds_on_host(shape, size):
            what = "the free memory or CPUs are" if shape.cpus else "the free memory is"
        else:
            free = room.candidates(shape, size)
            what = _gpus_are(set(hold.gpus).intersection(free) or free)
        cause = f"{what} held for job {hold.job.id}"
        gap = hold.longest_fill(shape)
        shorter = f"a --time of at most {format_span(gap)}, or " if gap >= 1 else ""
        return Wait("hold", cause, f"{shorter}--preemptible, would let it fill in")
