"""The scheduler: the one way to change the queue, and the questions that can be asked of it."""

from collections.abc import Callable, Sequence
from typing import Any

from gflow.model.access import Actor
from gflow.model.gpus import Machine
from gflow.model.history import History
from gflow.model.job import Job
from gflow.model.rules import Policy
from gflow.scheduler import events, invariants
from gflow.scheduler.events import Event, Outcome
from gflow.scheduler.explain.reasons import Explainer
from gflow.scheduler.handlers import (
    clusters,
    controls,
    dispatch,
    draining,
    edits,
    endings,
    interactive,
    observations,
    redoing,
    results,
    settling,
    submissions,
)
from gflow.scheduler.handlers.gpus import gpu_health, gpu_identity, gpu_suspects, prologs
from gflow.scheduler.state import JOBS_PER_TURN, QueueState, SavedState

_HANDLERS: dict[type[Event], Callable[[QueueState, Any, float], None]] = {
    events.Submit: submissions.submit,
    events.Redo: redoing.redo,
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
    events.MachineSeen: gpu_health.machine_seen,
    events.XidSeen: gpu_health.xid_seen,
    events.PrologPassed: prologs.passed,
    events.HookFailed: gpu_health.hook_failed,
    events.DrainGpus: gpu_health.drain,
    events.ResumeGpus: gpu_health.resume,
    events.ForgetGpus: gpu_identity.forget,
    events.ProbeEnded: gpu_suspects.probe_ended,
    events.Observed: observations.observed,
    events.Listening: interactive.listening,
    events.ResultsSeen: results.results_seen,
    events.StopEarly: results.stop_early,
    events.RemoteSeen: clusters.seen,
    events.ClusterSeen: clusters.cluster_seen,
    events.ClusterPaused: clusters.paused,
    events.ClusterLoginRefused: lambda queue, event, now: None,
    events.CreateToken: controls.create_token,
    events.RevokeToken: controls.revoke_token,
    events.Configure: controls.configure,
    events.AllowGpus: controls.allow_gpus,
    events.IgnoreProcess: controls.ignore_process,
    events.Drain: draining.drain,
    events.SetQuota: controls.set_quota,
    events.RemoveQuota: controls.remove_quota,
    events.Reserve: controls.reserve,
    events.CancelReservation: controls.cancel_reservation,
    events.DiskProblem: lambda queue, event, now: None,
    events.Schedule: dispatch.schedule,
}
_EXPLANATIONS_KEEP_SECS = 1.0


class Scheduler:
    def __init__(self, policy: Policy, machine: Machine, history: History, saved: SavedState, now: float) -> None:
        self.queue = QueueState(policy, machine, history, saved, now)
        """For reading. Only `handle` changes it."""
        settling.settle(self.queue, now)
        self._explainer: Explainer | None = None

    def handle(self, event: Event, now: float) -> Outcome:
        """Applies one event. A `GflowError` means that it was refused whole and changed nothing.

        The history must show the outcome's changes before the next event.
        """
        queue, self._explainer = self.queue, None
        # Work that is left over belongs to the passes, or a burst of events would take as many turns at it.
        is_behind = queue.dependencies.has_moved and not (isinstance(event, events.Schedule) and event.takes_turn)
        queue.turn_left = 0 if is_behind else JOBS_PER_TURN
        try:
            _HANDLERS[type(event)](queue, event, now)
            settling.settle(queue, now)
            queue.out.left_work = queue.dependencies.has_moved and not is_behind
            return queue.out
        finally:
            queue.out = Outcome()

    def next_wake(self, now: float) -> float | None:
        return dispatch.next_wake(self.queue, now)

    def explainer(self, now: float) -> Explainer:
        if self._explainer is None or not 0 <= now - self._explainer.now < _EXPLANATIONS_KEEP_SECS:
            self._explainer = Explainer(self.queue, now)
        return self._explainer

    def to_redo(self, ids: Sequence[int], cascade: bool, by: Actor) -> list[Job]:
        named, dependents = redoing.redo_sources(self.queue, ids, cascade, by)
        return named + dependents

    def check(self) -> None:
        invariants.check(self.queue)
