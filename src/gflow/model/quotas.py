"""Limits for each user and project."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

Limit = Annotated[int, Meta(ge=0, le=2**32 - 1)] | Literal["unlimited"] | None
"""None leaves the choice to the next entry in line; "unlimited" overrules it."""

Hours = Annotated[float, Meta(ge=0, le=1e9)] | Literal["unlimited"] | None
Period = Literal["week", "month"]


class Scope(StrEnum):
    USER = "user"
    PROJECT = "project"
    DEFAULT_USER = "default_user"
    DEFAULT_PROJECT = "default_project"


class QuotaLimits(Struct, frozen=True, omit_defaults=True):
    max_running_jobs: Limit = None
    max_running_gpus: Limit = None
    max_queued_jobs: Limit = None
    gpu_hours: Hours = None
    """The budget for each period."""
    per: Period | None = None

    def over(self, weaker: "QuotaLimits") -> "QuotaLimits":
        pairs = zip(structs.astuple(self), structs.astuple(weaker), strict=True)
        return QuotaLimits(*(other if own is None else own for own, other in pairs))


NO_LIMITS = QuotaLimits()


class Quotas(Struct, frozen=True, omit_defaults=True):
    default_user: QuotaLimits = NO_LIMITS
    default_project: QuotaLimits = NO_LIMITS
    users: dict[str, QuotaLimits] = {}
    projects: dict[str, QuotaLimits] = {}
    over_budget: Literal["wait", "last"] = "wait"
    """Only from the configuration. With "last", jobs past a budget still get GPUs that nobody else wants."""

    def entry(self, scope: Scope, name: str = "") -> QuotaLimits:
        if scope is Scope.USER:
            return self.users.get(name, NO_LIMITS)
        if scope is Scope.PROJECT:
            return self.projects.get(name, NO_LIMITS)
        return self.default_user if scope is Scope.DEFAULT_USER else self.default_project

    def with_entry(self, scope: Scope, name: str, limits: QuotaLimits) -> "Quotas":
        if scope in (Scope.DEFAULT_USER, Scope.DEFAULT_PROJECT):
            return structs.replace(self, **{scope.value: NO_LIMITS if limits == NO_LIMITS else limits})
        field = "users" if scope is Scope.USER else "projects"
        entries = {**getattr(self, field), name: limits}
        return structs.replace(self, **{field: {k: v for k, v in entries.items() if v != NO_LIMITS}})
