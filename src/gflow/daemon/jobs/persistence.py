"""Between the scheduler and the store, which do not know each other."""

from gflow.model.rules import Controls, Turns
from gflow.scheduler.events import Outcome
from gflow.scheduler.state import SavedState
from gflow.store import digests
from gflow.store.database import Store


def load(store: Store) -> SavedState:
    controls, turns = store.setting("controls", Controls, Controls()), store.setting("turns", Turns, Turns())
    return SavedState(store.live_jobs(), store.next_id, controls, store.usage(), turns)


def save(store: Store, outcome: Outcome) -> None:
    store.save_jobs(outcome.jobs.values(), outcome.respecified)
    if outcome.revived:
        digests.forget(store, outcome.revived)
    store.save_usage(outcome.usage)
    if outcome.controls is not None:
        store.save_setting("controls", outcome.controls)
    if outcome.turns is not None:
        store.save_setting("turns", outcome.turns)
