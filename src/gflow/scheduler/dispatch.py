"""Applying a scheduling pass, and knowing when the next one is due."""

from math import inf

from gflow.model.job import Stop
from gflow.scheduler import backfill
from gflow.scheduler.books import Books
from gflow.scheduler.events import Schedule
from gflow.scheduler.planner import make_plan


def schedule(books: Books, event: Schedule, now: float) -> None:
    books.ring_timers(now)
    if not books.ready and not books.turns.kept:
        return
    plan = make_plan(books, now)
    for victim in plan.victims:
        books.stop(victim, Stop.PREEMPT, now)
    for start in plan.starts:
        books.start(start.job, start.gpus, start.fills_for, now)
    books.set_turns(plan.turns)


def next_wake(books: Books, now: float) -> float | None:
    """The next time at which a job could start with no event to cause it."""
    times = [books.timers.next_time(), backfill.lapse_time(books.turns, books.policy)]
    if books.turns.kept:
        times += (time for t in books.tenants.values() if now < (time := t.end + backfill.STUCK_AFTER_SECS) < inf)
    if books.ready:
        edges = [edge for r in books.controls.reservations if r.cancelled_at is None for edge in (r.start, r.end)]
        times += (time for time in (*edges, books.turns.lapsed_until) if time > now)
    return min((time for time in times if time is not None), default=None)
