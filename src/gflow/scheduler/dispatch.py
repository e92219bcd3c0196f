"""Applying a scheduling pass, and knowing when the next one is due."""

from collections.abc import Collection
from math import inf

from gflow.model.job import Stop
from gflow.scheduler import backfill, remote
from gflow.scheduler.books import Books
from gflow.scheduler.events import Schedule
from gflow.scheduler.ledger import Tally
from gflow.scheduler.planner import make_plan


def schedule(books: Books, event: Schedule, now: float) -> None:
    """A start can meet an `after` dependency, whose job then has its chance at once."""
    books.ring_timers(now)
    _pass(books, now)
    while books.gates.has_moved:
        books.settle(now)
        _pass(books, now)


def _pass(books: Books, now: float) -> None:
    claims = _start_here(books, now) if books.ready or books.turns.kept else {}
    if books.outbound:
        claimed = Tally()
        for job_id in claims:
            claimed.count(books.jobs[job_id], 1, running=True)
        remote.send_on(books, claims, claimed, now)


def _start_here(books: Books, now: float) -> Collection[int]:
    """Returns the jobs that start as soon as others have given way."""
    plan = make_plan(books, now)
    for victim in plan.victims:
        books.stop(victim, Stop.PREEMPT, now)
    for start in plan.starts:
        books.start(start.job, start.gpus, start.fills_for, now)
    books.set_turns(plan.turns)
    return plan.claims


def next_wake(books: Books, now: float) -> float | None:
    """The next time at which a job could start with no event to cause it."""
    times = [books.timers.next_time(), backfill.lapse_time(books.turns, books.policy)]
    times += (outbound.timers.next_time() for outbound in books.outbound.values())
    if books.turns.kept:
        times += (time for t in books.tenants.values() if now < (time := t.end + backfill.STUCK_AFTER_SECS) < inf)
    if books.ready:
        edges = [edge for r in books.controls.reservations if r.cancelled_at is None for edge in (r.start, r.end)]
        times += (time for time in (*edges, books.turns.lapsed_until) if time > now)
    return min((time for time in times if time is not None), default=None)
