"""Tools that say which run won, and what killed the rest."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from gflow.client.client import ApiClient
from gflow.mcp.bounds import first_that_fit
from gflow.mcp.tool import Arguments, Json, OneJob, Passed, Reply, Tools

tools = Tools()

_DEFAULT_POINTS, _MOST_LEADERS = 30, 10


class SweepArguments(OneJob):
    objective: str | None = None
    """Rank by this metric, such as acc:max, in place of the sweep's first. It is read from the logs if need be."""
    by: Literal["last", "best"] | None = None
    """Rank by each run's last value, or by its best."""


class CurveArguments(OneJob):
    metric: str | None = None
    max_points: Annotated[int, Field(ge=2, le=400)] | None = None
    """For each metric. Default 30."""


class Curves(Reply):
    job_id: int
    curves: dict[str, list[tuple[float, float | str]]]
    """Steps and values, evenly thinned. The last is always there."""
    warnings: list[str]


class RecentArguments(Arguments):
    user: str | None = None
    """A comma list. Default: you."""
    since: int | None = None
    """Unix seconds. Default: a week ago."""


class Recent(Reply):
    sweeps: list[Json]
    """The newest first."""
    has_more: bool


@tools.add("Show a sweep's results")
def get_sweep_results(client: ApiClient, wanted: SweepArguments) -> Passed:
    """For the submission that a job is in: counts by state, failures by cause, and the `verdict` on which run won.

    `best` is that run's id. While it is null no run has won, and `verdict` says what is needed.
    """
    summary = client.sweep(str(wanted.job_id), wanted.objective, wanted.by)
    brief = {key: value for key, value in summary.items() if key not in ("ranking", "figures")}
    lists: dict[str, Sequence[object]] = {
        "leaders": summary["leaders"],
        "settings": summary["settings"],
        "diverged": summary["diverged"],
    }
    return Passed.model_validate(brief | {key: items[:_MOST_LEADERS] for key, items in lists.items()})


@tools.add("Show a job's metrics")
def get_job_metrics(client: ApiClient, wanted: CurveArguments) -> Curves:
    """The curves of the metrics that a job printed or logged."""
    (job,), most = client.curves(str(wanted.job_id), wanted.metric), wanted.max_points or _DEFAULT_POINTS
    curves = {name: points[:: -(len(points) // most + 1)][::-1] for name, points in job["curves"].items()}
    return Curves(job_id=wanted.job_id, curves=curves, warnings=job["warnings"])


@tools.add("Sum up recent submissions")
def list_sweeps(client: ApiClient, wanted: RecentArguments) -> Recent:
    """One entry for each live or recent submission: what it was, its counts, its best result, its causes of failure."""
    found = client.recent_sweeps(user=wanted.user or client.user, since=wanted.since, limit=200)
    shown = first_that_fit(reversed(found))
    return Recent(sweeps=shown, has_more=len(shown) < len(found))
