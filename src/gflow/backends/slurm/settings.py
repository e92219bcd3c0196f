"""The keys of a `[clusters.NAME]` table."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gflow.model.limits import MAX_DURATION_SECS


class Cluster(Struct, frozen=True):
    type: Literal["slurm"] = "slurm"
    max_jobs: Annotated[int, Meta(ge=1, le=100_000)] = 200
    overflow: bool = True
    overflow_after_secs: Annotated[int, Meta(ge=0, le=MAX_DURATION_SECS)] = 0
