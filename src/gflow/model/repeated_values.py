"""Keeps one copy in memory of the values that many waiting jobs have in common.

A shell loop submits each job with a spec of its own, but from the same directory and with the same `ulimit`. A copy of
those for each job would nearly double the memory that a long queue takes.
"""

from functools import lru_cache
from operator import attrgetter

from msgspec import structs

from gflow.model.job import Spec

# Each of these is limited in size, and so the cache is too.
_FIELDS = (
    "user", "directory", "environment", "resource_limits", "conda_env", "script", "script_text", "output",
    "error_output", "slurm", "snapshot",
)  # fmt: skip
_values_of = attrgetter(*_FIELDS)


@lru_cache(maxsize=64)
def _first_copy(value: object) -> object:
    return value


def deduplicated(spec: Spec) -> Spec:
    """An equal spec, made of the same objects as recent ones where their values are equal."""
    given = {name: _first_copy(value) for name, value in zip(_FIELDS, _values_of(spec), strict=True) if value}
    return structs.replace(spec, **given)
