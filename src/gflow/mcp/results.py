"""Tools that say which run won, and what killed the rest."""

from typing import Annotated

from pydantic import Field

from gflow.client.client import ApiClient
from gflow.mcp.bounds import first_that_fit
from gflow.mcp.tool import Arguments, Json, OneJob, Passed, Reply, Tools

tools = Tools()

_DEFAULT_POINTS, _MOST_LEADERS = 30, 10


class SweepArguments(OneJob):
    objective: str | None = None
    """Rank by this metric, such as acc:max, in place of the first that the sweep named."""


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
    """For the submission that a job is in: counts by state, its best tasks (`leaders`), and its failures by cause."""
    summary = client.sweep(str(wanted.job_id), wanted.objective)
    return Passed.model_validate({**summary, "leaders": summary["leaders"][:_MOST_LEADERS]})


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
