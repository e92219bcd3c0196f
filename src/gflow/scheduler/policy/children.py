"""Jobs that a running job submitted, and may be waiting for.

If the parent has what the reserved job needs, or the last slot for a job without a GPU, its child must pass, or they
would wait for each other for ever. But a job that submits its successor must not gain a way past the queue. Only time
tells the two apart. So a child passes once its parent has outlasted a delay, which is four times as long for each pass
that led to that parent.
"""

from gflow.model.job import Job

_FIRST_DELAY_SECS = 5
_MOST_STEPS = 20


def may_pass_at(child: Job, parent: Job) -> float:
    return child.waiting_since + _FIRST_DELAY_SECS * 4.0 ** min(parent.passes, _MOST_STEPS)
