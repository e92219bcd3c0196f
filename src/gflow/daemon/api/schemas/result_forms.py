"""What a job came to, in replies. All that comes from its log is only for those who may read that."""

import os
from difflib import get_close_matches
from math import isfinite

from msgspec import Struct

from gflow.model.job import Job
from gflow.model.results import Figure, Results
from gflow.model.states import State
from gflow.model.text.encoding import readable
from gflow.model.text.metrics import parse_metric
from gflow.model.text.titles import program_in
from gflow.model.text.units import plural
from gflow.scheduler.explain import causes

Value = float | str
"""A number, or `nan`, `inf` or `-inf`, which JSON has no numbers for."""


class FigureForm(Struct, gc=False):
    last: Value
    best: Value | None
    step: float


class CauseForm(Struct, gc=False):
    kind: str
    summary: str
    evidence: str | None
    hint: str


class CodeForm(Struct, gc=False):
    commit: str
    dirty: bool


def value_form(value: float) -> Value:
    return value if isfinite(value) else str(value)


def figure_forms(job: Job) -> dict[str, FigureForm]:
    """The named metrics come first, in their order."""
    if not (job.results and job.results.figures):
        return {}
    goals = dict(map(parse_metric, job.spec.metrics))

    def form(figure: Figure) -> FigureForm:
        best = figure.highest if goals.get(figure.name) else figure.lowest
        return FigureForm(value_form(figure.last), None if best is None else value_form(best), figure.step)

    forms = {figure.name: form(figure) for figure in job.results.figures}
    return {name: forms[name] for name in goals if name in forms} | forms


def cause_form(job: Job, may_read_log: bool) -> CauseForm | None:
    cause = causes.cause_of(job, may_read_log)
    return None if cause is None else CauseForm(cause.kind, cause.summary, cause.evidence, causes.hint_for(job, cause))


def code_form(job: Job) -> CodeForm | None:
    if snapshot := job.spec.snapshot:
        return CodeForm(snapshot.commit, snapshot.dirty) if snapshot.commit else None
    code = job.results.code if job.results else None
    return None if code is None else CodeForm(code.commit, code.changes is not None)


def metric_warnings(job: Job) -> list[str]:
    results, warnings = job.results or Results(), []
    is_read = job.state in (State.FINISHED, State.TIMEOUT) and job.spec.terminal is None
    for name in job.spec.printed_metrics if is_read else ():
        if results.figure(name) is None:
            seen = list(dict.fromkeys([*(figure.name for figure in results.figures), *results.other_names]))
            near = get_close_matches(name, seen, n=1)
            hint = f"did you mean {near[0]}?" if near else f"it has {', '.join(seen[:8]) or 'no number with a name'}."
            warnings.append(f"The metric {name} never appeared in its output; {hint}")
    if results.bad_lines:
        warnings.append(f"$GFLOW_METRICS had {plural(results.bad_lines, 'line')} without a JSON object.")
    return warnings


def program_of(job: Job) -> str:
    """A few words for what it runs."""
    if job.spec.allocation:
        return "galloc"
    if job.spec.script:
        return readable(os.path.basename(job.spec.script))
    return program_in(readable(job.command[:2000])) if job.command else "<stdin>"


def title_of(job: Job) -> str:
    """Its program, and what sets it apart from the other tasks."""
    values = (f"{name}={readable(value[:40])}" for name, value in list((job.task.parameters or {}).items())[:8])
    return " ".join([program_of(job), *values, *([] if job.task.index is None else [f"[{job.task.index}]"])])
