"""The dashboard's queries agree with plain sorting, across many stretches of each index."""

from itertools import chain, product
from random import Random
from typing import get_args

import pytest

from gflow.model.job import Job, PastRun, Spec, Task
from gflow.model.states import ENDED, State
from gflow.store import dashboard_queries
from gflow.store.dashboard_queries import PageFilter
from gflow.store.database import IN_MEMORY, Store

NOW = 1000.0
EXPECTED = {job_id: 2000 - job_id for job_id in range(1, 100)}
KEYS = {
    "id": lambda job: job.id,
    "name": lambda job: (job.task.name or job.command).decode().casefold(),
    "user": lambda job: job.spec.user,
    "project": lambda job: job.spec.project or "",
    "state": lambda job: job.state,
    "gpus": lambda job: job.spec.gpus,
    "started": lambda job: job.started_at or EXPECTED.get(job.id),
    "ended": lambda job: job.finished_at,
    "runtime": lambda job: None if job.started_at is None else (job.finished_at or NOW) - job.started_at,
}
FILTERS = [
    (PageFilter(), lambda job: True),
    (PageFilter(states=ENDED, user="u2"), lambda job: job.state in ENDED and job.spec.user == "u2"),
    (PageFilter(project="p", user="u1"), lambda job: (job.spec.project, job.spec.user) == ("p", "u1")),
    (PageFilter(sweep=2), lambda job: job.sweep == 2 and not job.replaced_by),
    (PageFilter(text="A_"), lambda job: job.task.name == b"a_b"),
    (PageFilter(states=ENDED), lambda job: job.state in ENDED),
    (PageFilter(states=[State.FINISHED]), lambda job: job.state is State.FINISHED),
    (PageFilter(states=ENDED, text="ÉTÉ"), lambda job: job.state in ENDED and job.task.name == "été".encode()),
    (PageFilter(text="PY train"), lambda job: job.task.name is None),
    (PageFilter(text="job"), lambda job: False),
    (PageFilter(text="gjob-37-"), lambda job: job.id == 37),
    (PageFilter(text="%"), lambda job: False),
    (PageFilter(text="37"), lambda job: "37" in str(job.id)),
]


def random_job(job_id, random):
    state = random.choice(list(State))
    spec = Spec(
        uid=0,
        user=random.choice(["u1", "u2"]),
        project=random.choice([None, "p"]),
        gpus=random.randrange(3),
        command=b"python train.py",
    )
    started = None if state in (State.QUEUED, State.HOLD, State.CANCELLED) else random.randint(1, 30)
    return Job(
        id=job_id,
        spec=spec,
        task=Task(random.choice([None, b"a_b", b"axb", b"Zed", "été".encode(), "Éz".encode()])),
        sweep=random.randint(1, 2),
        submitted_at=0,
        state=state,
        replaced_by=random.choice([None, None, 1]),
        preempted_runs=random.choice([(), (), (PastRun(0, 1, (5,)),)]),
        gpu_ids=started and tuple(range(spec.gpus)),
        started_at=started,
        finished_at=random.randint(31, 40) if state in ENDED else None,
    )


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setattr(dashboard_queries, "_STRETCH", 7)
    monkeypatch.setattr(dashboard_queries, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(dashboard_queries, "_TEXTS_AT_ONCE", 7)
    random, store = Random(1), Store(IN_MEMORY)
    jobs = [random_job(job_id, random) for job_id in range(1, 400)]
    store.save_jobs(jobs)
    yield store, jobs
    store.close()


def ranked(store, wanted, column, descending, needed):
    ranking = dashboard_queries.Ranking(column, descending, needed, NOW, EXPECTED)
    return ranking, len(list(ranking.gather(store, wanted)))


@pytest.mark.parametrize("column", get_args(dashboard_queries.Column))
def test_ranking_is_the_head_of_a_plain_sort(stored, column):
    store, jobs = stored
    for (wanted, passes), descending, needed in product(FILTERS, (False, True), (1, 20, 500)):
        found = list(filter(passes, jobs))[:: -1 if descending else 1]
        blank = [job for job in found if KEYS[column](job) is None]
        shown = [job for job in found if KEYS[column](job) is not None]
        matches = sorted(shown, key=KEYS[column], reverse=descending) + blank
        ranking, _ = ranked(store, wanted, column, descending, needed)
        assert ranking.ids == [job.id for job in matches[:needed]]
        assert (ranking.total, ranking.total_is_exact) == (len(matches), True)


def test_in_the_order_of_ids_counting_stops_early(stored, monkeypatch):
    store, jobs = stored
    monkeypatch.setattr(dashboard_queries, "_COUNTED_AT_LEAST", 10)
    ranking, stretches = ranked(store, PageFilter(), "id", True, 5)
    assert ranking.ids == [job.id for job in jobs[:-6:-1]]
    assert (ranking.total, ranking.total_is_exact, stretches) == (14 * len(State), False, 2 * len(State))


def test_the_newest_of_the_history_are_found_without_reading_it_all(stored, monkeypatch):
    store, jobs = stored
    monkeypatch.setattr(dashboard_queries, "_COUNTED_AT_LEAST", 10)
    ranking, stretches = ranked(store, PageFilter(states=ENDED), "ended", True, 5)
    newest = sorted(jobs, key=lambda job: (job.finished_at or 0, job.id), reverse=True)
    assert (ranking.ids, ranking.total_is_exact, stretches) == ([job.id for job in newest[:5]], False, 2)


def test_gpu_uses_come_once_each_and_latest_first(stored):
    store, jobs = stored
    used = [job for job in jobs if (job.gpu_ids or job.preempted_runs) and (job.finished_at or NOW) >= 35]
    used.sort(key=lambda job: (job.finished_at or NOW, job.id), reverse=True)
    found = list(chain.from_iterable(dashboard_queries.gpu_uses(store, since=35)))
    assert [(use.job, use.gpus, use.preempted_runs) for use in found] == [
        (job.id, job.gpu_ids or (), job.preempted_runs) for job in used
    ]


def test_no_query_scans_the_table_or_sorts_gpu_uses(stored):
    store, statements = stored[0], []
    store.connection.set_trace_callback(statements.append)
    next(dashboard_queries.gpu_uses(store, 35))
    for wanted, _ in FILTERS:
        next(dashboard_queries.Ranking("user", False, 5, NOW).gather(store, wanted))
    next(dashboard_queries.Ranking("ended", True, 5, NOW).gather(store, PageFilter(states=ENDED)))
    store.connection.set_trace_callback(None)
    plans = [store.connection.execute(f"EXPLAIN QUERY PLAN {text.replace('Inf', '9e999')}") for text in statements]
    steps = [[row[3] for row in plan] for plan in plans]
    assert len(steps[0]) == 1
    assert all(plan[0].startswith("SEARCH") and "?" in plan[0] for plan in steps), steps
