"""The scheduler: the one way to change the queue, and the questions that can be asked of it."""

from collections.abc import Callable, Sequence
from typing import Any

from gflow.model.access import Actor
from gflow.model.gpus import Machine
from gflow.model.history import History
from gflow.model.job import Job
from gflow.model.rules import Policy
from gflow.scheduler import controls, dispatch, edits, endings, events, remote, submissions, tokens, watch
from gflow.scheduler.books import Books, Saved
from gflow.scheduler.events import Event, Outcome
from gflow.scheduler.explain import Explainer

_HANDLERS: dict[type[Event], Callable[[Books, Any, float], None]] = {
    events.Submit: submissions.submit,
    events.Redo: submissions.redo,
    events.Cancel: edits.cancel,
    events.Conclude: edits.conclude,
    events.Requeue: edits.requeue,
    events.SendSignal: edits.send_signal,
    events.Hold: edits.hold,
    events.Release: edits.release,
    events.Update: edits.update,
    events.SetGroupLimit: edits.set_group_limit,
    events.Exited: endings.exited,
    events.ShuttingDown: controls.shutting_down,
    events.AccountsExpired: edits.cancel_for_expired_accounts,
    events.MachineSeen: controls.machine_seen,
    events.Observed: watch.observed,
    events.RemoteSeen: remote.seen,
    events.ClusterSeen: remote.cluster_seen,
    events.CreateToken: tokens.create,
    events.RevokeToken: tokens.revoke,
    events.Configure: controls.configure,
    events.AllowGpus: controls.allow_gpus,
    events.IgnoreProcess: controls.ignore_process,
    events.Drain: controls.drain,
    events.SetQuota: controls.set_quota,
    events.RemoveQuota: controls.remove_quota,
    events.Reserve: controls.reserve,
    events.CancelReservation: controls.cancel_reservation,
    events.Schedule: dispatch.schedule,
}
_EXPLANATIONS_KEEP_SECS = 1.0


class Scheduler:
    def __init__(self, policy: Policy, machine: Machine, history: History, saved: Saved, now: float) -> None:
        self.books = Books(policy, machine, history, saved, now)
        """For reading. Only `handle` changes it."""
        self._explainer: Explainer | None = None

    def handle(self, event: Event, now: float) -> Outcome:
        """Applies one event. A `GflowError` means that it was refused whole and changed nothing.

        The history must show the outcome's changes before the next event.
        """
        books, self._explainer = self.books, None
        try:
            _HANDLERS[type(event)](books, event, now)
            books.settle(now)
            return books.out
        finally:
            books.out = Outcome()

    def next_wake(self, now: float) -> float | None:
        return dispatch.next_wake(self.books, now)

    def explainer(self, now: float) -> Explainer:
        if self._explainer is None or not 0 <= now - self._explainer.now < _EXPLANATIONS_KEEP_SECS:
            self._explainer = Explainer(self.books, now)
        return self._explainer

    def to_redo(self, ids: Sequence[int], cascade: bool, by: Actor) -> list[Job]:
        named, dependents = submissions.redo_sources(self.books, ids, cascade, by)
        return named + dependents

    def check(self) -> None:
        self.books.check()
