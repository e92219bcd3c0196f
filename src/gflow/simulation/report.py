"""What a replay comes to: waits by kind of job and by user, and utilisation."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from gflow.cli import table
from gflow.model.text.units import format_span, plural
from gflow.simulation.replay import Replay, TraceJob

_HOUR = 3600
_KINDS: dict[str, Callable[[TraceJob], bool]] = {
    "all": lambda job: True,
    "short (to 1h, 2 GPUs)": lambda job: job.runtime <= _HOUR and job.gpus <= 2,
    "long (over 6h)": lambda job: job.runtime > 6 * _HOUR,
    "wide (4+ GPUs)": lambda job: job.gpus >= 4,
    "resumable": lambda job: job.resumable,
}


def utilisation(jobs: Sequence[TraceJob], result: Replay, gpus: int) -> float:
    """Up to the last submission, so that a policy which falls behind is not flattered by catching up afterwards."""
    first, last = min(job.submit for job in jobs), max(job.submit for job in jobs)
    if last == first:
        last = max((run.end for run in result.runs), default=first)
    used = sum(jobs[run.row].gpus * max(0, min(run.end, last) - run.start) for run in result.runs)
    return used / (gpus * (last - first)) if used else 0


def report(jobs: Sequence[TraceJob], results: Mapping[str, Replay], gpus: int) -> Iterator[str]:
    """The first result is the one that was asked for. A second is what it is compared with."""
    by_kind = {name: [row for row, job in enumerate(jobs) if test(job)] for name, test in _KINDS.items()}
    by_user = defaultdict(list)
    for row, job in enumerate(jobs):
        by_user[job.user].append(row)
    chosen, *others = results
    yield f"Waits under {chosen} on {gpus} GPUs" + "".join(f", beside {other}'s" for other in others) + ".\n"
    yield _waits("KIND", by_kind, results)
    yield _waits("USER", dict(sorted(by_user.items())), results)
    shares = (f"{utilisation(jobs, result, gpus):.1%} under {name}" for name, result in results.items())
    yield f"Utilisation: {', '.join(shares)}."
    if stops := len(results[chosen].runs) - len(results[chosen].waits):
        yield f"Resumable jobs gave way {plural(stops, 'time')}."


def _waits(title: str, groups: Mapping[str, list[int]], results: Mapping[str, Replay]) -> str:
    chosen, *others = results
    lines = [[title, "JOBS", "MEAN", "P95", "WORST"]]
    for other in others:
        lines[0] += [f"{other.upper()}_{figure}" for figure in ("MEAN", "P95", "WORST")] + ["MEAN_RATIO"]
    for name, rows in groups.items():
        if ours := _figures(rows, results[chosen]):
            lines.append([name, str(sum(row in results[chosen].waits for row in rows)), *map(format_span, ours)])
            for theirs in (_figures(rows, results[other]) for other in others):
                lines[-1] += map(format_span, theirs) if theirs else "---"
                lines[-1].append(f"{ours[0] / theirs[0]:.2f}" if theirs and theirs[0] else "-")
    return table.render(lines, gap=2)


def _figures(rows: list[int], result: Replay) -> tuple[float, float, float] | None:
    waits = sorted(result.waits[row] for row in rows if row in result.waits)
    return (sum(waits) / len(waits), waits[int(0.95 * len(waits))], waits[-1]) if waits else None
