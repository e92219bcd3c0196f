"""Keeping the budgets up to date, and telling people when theirs run low."""

from gflow.model.job import Spec
from gflow.scheduler.events import BudgetNotice
from gflow.scheduler.policy.budgets import Budget
from gflow.scheduler.policy.quotas import subjects_of
from gflow.scheduler.state import QueueState


def review(queue: QueueState, now: float) -> None:
    """Before and after each pass. A budget gets one notice at each percentage, and again if it is changed."""
    tracker = queue.quota_tracker
    busy = tracker.running_jobs.keys() | tracker.waiting.keys() if tracker.has_budgets else ()
    for budget in queue.budgets.review(sorted(busy), tracker, queue.allocations.values(), now):
        key, news = " ".join(budget.subject), (budget.renews_at, budget.hours, budget.percent_reached)
        if budget.percent_reached and queue.controls.budget_notices.get(key) != news:
            current = {name: told for name, told in queue.controls.budget_notices.items() if told[0] > now}
            queue.set_controls(budget_notices=current | {key: news})
            queue.out.budget_notices.append(BudgetNotice(*budget.subject, budget.percent_reached, _news(queue, budget)))


def warn_if_low(queue: QueueState, spec: Spec, now: float) -> None:
    for subject in subjects_of(spec.user, spec.project) if spec.gpus and queue.quota_tracker.has_budgets else ():
        if (budget := queue.budget_of(subject, now)) and budget.percent_reached:
            queue.out.warn(_news(queue, budget))


def _news(queue: QueueState, budget: Budget) -> str:
    effect = "wait" if queue.policy.quotas.over_budget == "wait" else "get only GPUs that nobody else wants"
    until_then = f"; until then its GPU jobs {effect}" if budget.percent_reached == 100 else ""
    return queue.budgets.describe(budget) + until_then
