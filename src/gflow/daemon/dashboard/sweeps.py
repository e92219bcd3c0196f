"""A sweep's outcomes, set against its parameters."""

from collections import Counter

from msgspec import Struct

from gflow.daemon.api.schemas.result_forms import Value, value_form
from gflow.daemon.jobs.pacing import paced
from gflow.model.states import State
from gflow.model.text.encoding import readable
from gflow.store import dashboard_queries, rows
from gflow.store.database import Store

MOST_VALUES = 50
MOST_TASKS = 1000


class Outcomes(Struct):
    states: dict[State, int]
    stopped_early: int
    """Of those that are Cancelled."""
    mean_run_secs: float | None
    """Of the jobs that finished."""


class Parameter(Struct):
    name: str
    values: list[tuple[str, Outcomes]]
    has_more_values: bool


class SweepTask(Struct):
    id: int
    state: State
    parameters: dict[str, str]
    stopped_early: bool
    value: Value | None
    """The last of the objective."""


class Sweep(Struct):
    id: int
    outcomes: Outcomes
    parameters: list[Parameter]
    tasks: list[SweepTask] | None
    """Null if there are too many to draw each."""


class _Tally:
    def __init__(self) -> None:
        self._states: Counter[State] = Counter()
        self._stopped_early, self._timed, self._seconds = 0, 0, 0.0

    def count(self, task: dashboard_queries.TaskOutcome) -> None:
        self._states[task.state] += 1
        self._stopped_early += task.stopped_early
        if task.state is State.FINISHED and task.run_secs is not None:
            self._timed += 1
            self._seconds += task.run_secs

    def outcomes(self) -> Outcomes:
        return Outcomes(dict(self._states), self._stopped_early, self._seconds / self._timed if self._timed else None)


def _value(task: dashboard_queries.TaskOutcome, objective: str | None) -> Value | None:
    figure = rows.decode_results(task.results).figure(objective) if task.results and objective else None
    return None if figure is None else value_form(figure.last)


async def sweep(store: Store, sweep_id: int, objective: str | None) -> Sweep:
    whole, crowded = _Tally(), set()
    by_value: dict[str, dict[bytes, _Tally]] = {}
    tasks: dict[int, dashboard_queries.TaskOutcome] = {}
    async for page in paced(dashboard_queries.task_outcomes(store, sweep_id)):
        for task in page:
            whole.count(task)
            if len(tasks) <= MOST_TASKS:
                tasks[task.job] = task
            for name, value in task.parameters.items():
                values = by_value.setdefault(name, {})
                if value not in values and len(values) < MOST_VALUES:
                    values[value] = _Tally()
                if tally := values.get(value):
                    tally.count(task)
                else:
                    crowded.add(name)
    parameters = [
        Parameter(name, [(readable(value), tally.outcomes()) for value, tally in values.items()], name in crowded)
        for name, values in by_value.items()
    ]
    drawn = [
        SweepTask(
            job_id,
            task.state,
            {name: readable(value) for name, value in task.parameters.items()},
            task.stopped_early,
            _value(task, objective),
        )
        for job_id, task in sorted(tasks.items())
    ]
    return Sweep(sweep_id, whole.outcomes(), parameters, drawn if len(drawn) <= MOST_TASKS else None)
