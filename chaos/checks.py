"""The promises, each as a function that yields its breaches. The daemon's word counts only against the journal."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from chaos.evidence import Evidence
from chaos.workload import RUNNING_QUOTA, Order
from tests.support.lab import seconds


def _last_attempts(seen: Evidence, order: Order) -> Iterator[dict[str, Any]]:
    for job_id in order.ids:
        job = seen.jobs.get(job_id)
        while job and job["replaced_by"]:
            job = seen.jobs.get(job["replaced_by"])
        yield job or {"id": job_id, "state": "unknown", "detail": None}


def _has_succeeded(seen: Evidence, order: Order) -> bool:
    return all(job["state"] == "Finished" for job in _last_attempts(seen, order))


def none_lost(seen: Evidence) -> Iterator[str]:
    finished = {(line.job, line.mark) for line in seen.journal if (line.kind, line.value) == ("out", "0")}
    for order in seen.orders:
        expected = order.ends_as if order.after is None or _has_succeeded(seen, order.after) else "Cancelled"
        for job in _last_attempts(seen, order):
            if job["state"] != expected and not (job["id"] in seen.bereft and job["state"] == "Failed"):
                yield f"job {job['id']} of {order.mark} is {job['state']}, not {expected}: {job['detail']}"
            elif job["state"] == "Finished" and (job["id"], order.mark) not in finished:
                yield f"job {job['id']} of {order.mark} is Finished, but never wrote its last line"


def _may_run_again(job: dict[str, Any]) -> int:
    """After giving way, and once after failing on a card that went bad."""
    on_a_bad_card = any("Xid" in warning or "off the bus" in warning for warning in job["warnings"])
    return int(job["preemptions"] * (job["preemptible"] or job["resumable"]) + on_a_bad_card)


def none_run_twice(seen: Evidence) -> Iterator[str]:
    starts = Counter(line.job for line in seen.journal if line.kind == "in")
    for job_id, times in starts.items():
        job = seen.jobs.get(job_id)
        if times > (1 + _may_run_again(job) if job else 0):
            yield f"job {job_id} began {times} times"


def none_submitted_twice(seen: Evidence) -> Iterator[str]:
    ids = defaultdict(set)
    for line in seen.journal:
        ids[line.mark, line.task, line.attempt].add(line.job)
    for job in seen.jobs.values():
        ids[job["name"], job["task_id"] or 0, job["attempt"]].add(job["id"])
    # The retry after a GPU's fault keeps the number of the attempt.
    excused = {
        job["id"]
        for job in seen.jobs.values()
        if job["replaced_by"] and (job["cause"] or {}).get("kind") == "gpu_fault"
    }
    yield from (
        f"{mark} became jobs {sorted(found)}" for (mark, _, _), found in ids.items() if len(found - excused) > 1
    )


def results_are_true(seen: Evidence) -> Iterator[str]:
    last_words = {line.job: line for line in seen.journal}
    acts = {order.mark: order.act for order in seen.orders}
    for job_id, job in seen.jobs.items():
        line = last_words.get(job_id)
        if job_id in seen.bereft or job["state"] == "Cancelled":
            continue
        if line and line.kind == "out":
            if job["exit_code"] != int(line.value):
                yield f"job {job_id} exited with {line.value}, but has {job['exit_code']}: {job['detail']}"
        elif job["state"] == "Failed" and (acts.get(job["name"]) != "grow" or "out of memory" not in job["detail"]):
            yield f"job {job_id} was cut short: {job['detail']}"


def metrics_are_true(seen: Evidence) -> Iterator[str]:
    watched = {order.mark for order in seen.orders if "metric" in order.fields}
    for job_id, job in seen.jobs.items():
        if (
            job["name"] in watched
            and job["state"] == "Finished"
            and job["metrics"].get("score", {}).get("last") != job_id
        ):
            yield f"job {job_id} printed its id as its score, but has {job['metrics']}"


def commands_ran_inside_their_jobs(seen: Evidence) -> Iterator[str]:
    for job_id, user, said in seen.entered:
        if said != f"{job_id} {seen.uids[user]}":
            yield f"a command of {user} in job {job_id} saw {said!r}"


def none_started_on_a_drained_card(seen: Evidence) -> Iterator[str]:
    for index, start, end in seen.drained:
        for job in seen.jobs.values():
            if index in (job["gpu_ids"] or ()) and start < seconds(job["started_at"]) < end:
                yield f"job {job['id']} started on GPU {index} while that was drained"


def no_gpu_or_core_shared(seen: Evidence) -> Iterator[str]:
    yield from (f"job {line.job} found {line.value} in use" for line in seen.journal if line.kind == "clash")
    for line in seen.journal:
        given = 0 if line.value == "-" else len(set(line.value.split(",")))
        if line.kind == "in" and line.job in seen.jobs and given != seen.jobs[line.job]["gpus"]:
            yield f"job {line.job} asked for {seen.jobs[line.job]['gpus']} GPUs and got {line.value}"


def dependencies_came_first(seen: Evidence) -> Iterator[str]:
    orders, done = {order.mark: order for order in seen.orders}, defaultdict(set)
    for line in seen.journal:
        after = orders[line.mark].after
        if line.kind == "in" and after and len(done[after.mark]) < after.tasks:
            yield f"job {line.job} began before {after.mark} had succeeded"
        if (line.kind, line.value) == ("out", "0"):
            done[line.mark].add(line.task)


def quotas_held(seen: Evidence) -> Iterator[str]:
    """Counts the runs that wrote both their lines, since only for those the journal tells how long they lasted."""
    orders, begun, steps = {order.mark: order for order in seen.orders}, {}, []
    for position, line in enumerate(seen.journal):
        if line.kind == "in":
            begun[line.job] = position
        elif line.kind == "out" and line.job in begun:
            steps += (begun.pop(line.job), 1, line), (position, -1, line)
    running: Counter[str] = Counter()
    for _, step, line in sorted(steps):
        order = orders[line.mark]
        for name, limit in (
            (order.user, RUNNING_QUOTA.get(order.user)),
            (order.mark, order.fields.get("max_concurrent")),
        ):
            running[name] += step
            if limit and step > 0 and running[name] > limit:
                yield f"with job {line.job}, {name} had {running[name]} running, over its limit of {limit}"


def run_as_their_owners(seen: Evidence) -> Iterator[str]:
    uids = {order.mark: seen.uids[order.user] for order in seen.orders}
    yield from (f"job {line.job} ran as uid {line.uid}" for line in seen.journal if line.uid != uids[line.mark])


def nothing_left_over(seen: Evidence) -> Iterator[str]:
    yield from seen.left_over


def database_is_sound(seen: Evidence) -> Iterator[str]:
    yield from seen.database_faults


def no_mishap(seen: Evidence) -> Iterator[str]:
    yield from seen.mishaps


CHECKS: tuple[Callable[[Evidence], Iterator[str]], ...] = (
    none_lost,
    none_run_twice,
    none_submitted_twice,
    results_are_true,
    metrics_are_true,
    commands_ran_inside_their_jobs,
    none_started_on_a_drained_card,
    no_gpu_or_core_shared,
    dependencies_came_first,
    quotas_held,
    run_as_their_owners,
    nothing_left_over,
    database_is_sound,
    no_mishap,
)


def breaches(seen: Evidence) -> dict[str, list[str]]:
    """Of the checks that fail."""
    return {check.__name__: found for check in CHECKS if (found := list(check(seen)))}
