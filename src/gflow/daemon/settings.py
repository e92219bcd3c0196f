"""The configuration's keys, their types and their defaults. docs/configuration.md describes each."""

import difflib
import os
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from gflow import sockets
from gflow.config.sources import DEFAULT_HOST, DEFAULT_PORT, Config
from gflow.daemon.notifications import settings as notification_settings
from gflow.machine import host
from gflow.model.errors import Invalid
from gflow.model.limits import MAX_DURATION_SECS
from gflow.model.quotas import Quotas
from gflow.model.references import parse_indices
from gflow.model.rules import Policy, QueuePolicy, Strategy
from gflow.model.times import find_zone
from gflow.model.units import is_count, parse_duration, parse_memory

_Seconds = Annotated[int, Meta(ge=0, le=MAX_DURATION_SECS)]
_Positive = Annotated[int, Meta(ge=1, le=MAX_DURATION_SECS)]
_Index = Annotated[int, Meta(ge=0, le=1023)]
_DEFAULT = Policy()


class FairShare(Struct, frozen=True):
    enabled: bool = _DEFAULT.fair_share
    half_life_secs: _Positive = _DEFAULT.half_life_secs


class Daemon(Struct, frozen=True):
    host: str = DEFAULT_HOST
    port: Annotated[int, Meta(ge=1, le=65535)] = DEFAULT_PORT
    gpus: tuple[_Index, ...] | str | None = None
    gpu_order: tuple[_Index, ...] | str = ()
    gpu_allocation_strategy: Strategy = _DEFAULT.strategy
    gpu_poll_interval_secs: _Positive = 10
    gpu_deadline_secs: _Positive = 5
    fair_share: FairShare = FairShare()


class Executor(Struct, frozen=True):
    type: Literal["process", "tmux"] = "process"


class Resources(Struct, frozen=True):
    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None


class Limits(Struct, frozen=True):
    kill_grace_secs: _Seconds = _DEFAULT.grace_secs
    max_grace_secs: _Seconds = _DEFAULT.max_grace_secs
    max_cpu_jobs: _Positive | None = None
    default_time: str | int | None = None
    max_time: str | int | None = None
    default_memory: str | int | None = None


class Scheduler(Struct, frozen=True):
    policy: QueuePolicy = _DEFAULT.queue
    fill_limit_secs: _Seconds = _DEFAULT.fill_secs
    max_hold_secs: _Positive = _DEFAULT.max_hold_secs
    overdue_secs: _Seconds = _DEFAULT.overdue_secs
    reservation_lookahead_secs: _Seconds = _DEFAULT.reservation_lookahead_secs


class Projects(Struct, frozen=True):
    known_projects: tuple[str, ...] | str = ()
    require_project: bool = False


class Client(Struct, frozen=True):
    trusted_users: tuple[str, ...] | str = ()


class Settings(Struct, frozen=True):
    timezone: str | None = None
    daemon: Daemon = Daemon()
    executor: Executor = Executor()
    resources: Resources = Resources()
    limits: Limits = Limits()
    scheduler: Scheduler = Scheduler()
    projects: Projects = Projects()
    quota: Quotas = Quotas()
    client: Client = Client()
    notifications: notification_settings.Notifications = notification_settings.Notifications()


class Checked(Struct, frozen=True):
    settings: Settings
    policy: Policy
    allowed_gpus: tuple[int, ...] | None
    warnings: list[str]


def check(config: Config) -> Checked:
    notification_warnings = notification_settings.check(config)  # first, since its errors quote no secret
    try:
        settings = msgspec.convert(config.merged(), Settings, strict=False)
    except msgspec.ValidationError:
        raise _blame(config) from None

    def read(key: str, parse: Callable[[str], Any]) -> Any:
        found = config.find(*key.split("."))
        try:
            return found and parse(",".join(map(str, found[1])) if isinstance(found[1], list) else str(found[1]))
        except Invalid as error:
            raise Invalid(f"{found and found[0]}: {key}: {error}") from None

    daemon, limits, scheduler = settings.daemon, settings.limits, settings.scheduler
    read("timezone", find_zone)
    read("daemon.host", _check_loopback)
    policy = Policy(
        queue=scheduler.policy,
        fill_secs=scheduler.fill_limit_secs,
        max_hold_secs=scheduler.max_hold_secs,
        overdue_secs=scheduler.overdue_secs,
        reservation_lookahead_secs=scheduler.reservation_lookahead_secs,
        fair_share=daemon.fair_share.enabled,
        half_life_secs=daemon.fair_share.half_life_secs,
        strategy=daemon.gpu_allocation_strategy,
        gpu_order=read("daemon.gpu_order", _parse_order) or (),
        max_cpu_jobs=limits.max_cpu_jobs or max(_DEFAULT.max_cpu_jobs, host.core_count()),
        grace_secs=limits.kill_grace_secs,
        max_grace_secs=max(limits.max_grace_secs, limits.kill_grace_secs),
        default_time=read("limits.default_time", parse_duration),
        max_time=read("limits.max_time", parse_duration),
        default_memory_mb=read("limits.default_memory", parse_memory),
        known_projects=tuple(name for name in config.names("projects", "known_projects") if name),
        require_project=settings.projects.require_project,
        quotas=settings.quota,
        accounts=frozenset({0, os.geteuid()}),
    )
    if policy.default_time and policy.max_time and policy.default_time > policy.max_time:
        raise Invalid("limits.default_time is longer than limits.max_time, so no job could use it; lower it")
    warnings = [f"{source}: {warning}" for source, layer in config.layers for warning in _unknown(layer, Settings, "")]
    return Checked(settings, policy, read("daemon.gpus", parse_allowed), warnings + notification_warnings)


def parse_allowed(text: str) -> tuple[int, ...] | None:
    return None if text.strip() in ("", "all") else tuple(parse_indices(text))


def _parse_order(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not all(map(is_count, words)) or len(set(map(int, words))) < len(words):
        raise Invalid("list each GPU index at most once, such as [3, 2, 1, 0]")
    return tuple(map(int, words))


def _check_loopback(name: str) -> None:
    if not sockets.is_loopback(name):
        raise Invalid(
            f"{name!r} is not loopback, and callers from other machines cannot be identified;"
            " use localhost, and an SSH tunnel from elsewhere"
        )


def _leaves(table: dict[str, Any], key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    for name, value in table.items():
        yield from _leaves(value, (*key, name)) if isinstance(value, dict) and value else [((*key, name), value)]


def _blame(config: Config) -> Invalid:
    """Finds the one value that is wrong by trying each alone, which also gives its whole key."""
    for key, value in _leaves(config.merged()):
        alone = value
        for name in reversed(key):
            alone = {name: alone}
        try:
            msgspec.convert(alone, Settings, strict=False)
        except msgspec.ValidationError as error:
            source, _ = config.find(*key) or ("configuration", None)
            problem = re.sub(r" - at `.*| \| null|`", "", str(error))
            if choices := _choices(key):
                problem = f"use {' or '.join(map(repr, choices))}"
            return Invalid(f"{source}: {'.'.join(key)} cannot be {value!r}: {problem[0].lower()}{problem[1:]}")
    return Invalid("The configuration is not valid")


def _field_types(kind: Any) -> dict[str, Any]:
    is_struct = isinstance(kind, type) and issubclass(kind, Struct)
    return {field.encode_name: field.type for field in msgspec.structs.fields(kind)} if is_struct else {}


def _choices(key: tuple[str, ...]) -> tuple[str, ...]:
    kind: Any = Settings
    for name in key:
        kind = _field_types(kind).get(name)
    return get_args(kind) if get_origin(kind) is Literal else ()


def _unknown(table: object, kind: Any, prefix: str) -> Iterator[str]:
    fields = _field_types(kind)
    for entry in table if isinstance(table, list) and get_origin(kind) is tuple else ():
        yield from _unknown(entry, get_args(kind)[0], prefix)
    for name, value in table.items() if isinstance(table, dict) else ():
        if get_origin(kind) is dict:
            yield from _unknown(value, get_args(kind)[1], f"{prefix}{name}.")
        elif name in fields:
            yield from _unknown(value, fields[name], f"{prefix}{name}.")
        else:
            near = difflib.get_close_matches(name, fields, n=1)
            yield f"unknown key {prefix}{name} is ignored" + (f"; did you mean {prefix}{near[0]}?" if near else "")
