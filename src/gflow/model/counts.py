"""Limits that are checked as a request is read, before that costs memory, and again by the scheduler."""

from gflow.model.errors import Invalid, TooLarge
from gflow.model.limits import MAX_DEPENDENCIES, MAX_JOBS_PER_SUBMISSION


def check_job_count(count: int) -> None:
    if not count:
        raise Invalid("Batch must contain at least one job")
    if count > MAX_JOBS_PER_SUBMISSION:
        raise TooLarge(f"A submission holds at most {MAX_JOBS_PER_SUBMISSION:,} jobs, not {count:,}; split it")


def check_dependency_count(count: int) -> None:
    if count > MAX_DEPENDENCIES:
        raise Invalid(f"A job can have at most {MAX_DEPENDENCIES:,} dependencies; depend on sweep:ID instead")
