"""From the bytes of one state, in whichever form a release of gflow wrote it, to its records.

A state is a map, with whole jobs or with split specs and runtimes, or a sequence of 5 or (in 0.4.11) 7 elements. In
either encoding its jobs may be a map by id, a list or null, and any record may be an array. A version above 4 is
refused.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from math import isfinite
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gflow.compat.state_files import records
from gflow.compat.state_files.records import U32, JobRuntime, JobSpec, OldJob, OldLimits, OldReservation, named, record
from gflow.model.limits import MAX_ID
from gflow.model.quotas import QuotaLimits, Quotas
from gflow.model.rules import FairShareUsage

NEWEST_VERSION = 4
_FIRST_WITH_RESERVATIONS = 3
_KEYS = (
    "version", "job_specs", "job_runtimes", "jobs", "state_path", "next_job_id", "allowed_gpu_indices",
    "reservations", "next_reservation_id", "fair_share_usage", "quota_overrides",
)  # fmt: skip
_KEYS_BEFORE_THE_SPLIT = (_KEYS[0], *_KEYS[3:9])
_SHARING_MODE_POSITION = records.JOB_FIELDS.index("gpu_sharing_mode")

_Decode = Callable[[Raw | bytes, Any], Any]


class UnreadableState(Exception):
    """Its text completes a sentence that begins with the file's name."""


class TooNew(UnreadableState):
    pass


class OldState(Struct, kw_only=True):
    form: str
    jobs: list[OldJob]
    """In the order of their ids."""
    next_job_id: int
    allowed_gpus: tuple[int, ...] | None
    reservations: list[OldReservation]
    next_reservation_id: int
    usage: dict[str, FairShareUsage]
    quotas: Quotas


class _JournalLine(Struct):
    kind: str
    scheduler: Raw = Raw(b"null")


@cache
def _decoder(is_json: bool, kind: Any) -> Callable[[Raw | bytes], Any]:
    return (msgspec.json.Decoder(kind) if is_json else msgspec.msgpack.Decoder(kind)).decode


@contextmanager
def _blaming(place: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise UnreadableState("is cut short") from None
        raise UnreadableState(f"is damaged ({place()}{str(error).replace('`', '')})") from None


def decode_journal(data: bytes) -> OldState | None:
    """None if its first line, which alone counts, is no snapshot."""
    with _blaming(str):
        line = msgspec.json.decode(data.lstrip().partition(b"\n")[0], type=_JournalLine)
    return decode(bytes(line.scheduler), is_json=True) if line.kind == "snapshot" else None


def decode(data: bytes, is_json: bool) -> OldState:
    def read(raw: Raw | bytes, kind: Any) -> Any:
        return _decoder(is_json, kind)(raw)

    with _blaming(str):
        top, shape = _top_level(data, read)

    def field(key: str, kind: Any, default: Any, finish: Callable[[Any], Any] = lambda value: value) -> Any:
        with _blaming(lambda: f"{key}: "):
            return finish(read(top[key], kind) if key in top else default)

    version = field("version", records.Count, NEWEST_VERSION)
    if version > NEWEST_VERSION:
        raise TooNew(f"has version {version}, and this release reads gflow's state up to version {NEWEST_VERSION}")
    specs, runtimes = field("job_specs", list[Raw], []), field("job_runtimes", list[Raw], [])
    whole = field("jobs", list[Raw] | dict[Any, Raw] | None, None) or []
    if specs or runtimes:
        jobs, layout = _split_jobs(specs, runtimes, read), "split jobs"
    elif isinstance(whole, dict):
        jobs, layout = _whole_jobs(list(whole.values()), read), "jobs by id"
    else:
        jobs, layout = _whole_jobs(whole, read), "a list of jobs" if whole else "no jobs"
    jobs.sort(key=lambda job: job[1].id)
    _refuse_duplicates("job", [runtime.id for _, runtime in jobs])
    if version < _FIRST_WITH_RESERVATIONS:
        top = {key: value for key, value in top.items() if key not in ("reservations", "next_reservation_id")}
    reservations = field("reservations", list[OldReservation | list[Any]], [], _reservations)
    _refuse_duplicates("reservation", sorted(reservation.id for reservation in reservations))
    return OldState(
        form=f"{'JSON' if is_json else 'MessagePack'}, version {version}, {shape} with {layout}",
        jobs=jobs,
        next_job_id=field("next_job_id", U32, 1),
        allowed_gpus=field("allowed_gpu_indices", tuple[U32, ...] | None, None),
        reservations=reservations,
        next_reservation_id=field("next_reservation_id", U32, 1),
        usage=field("fair_share_usage", dict[str, records.OldUsage | list[Any]], {}, _usage),
        quotas=field("quota_overrides", records.OldOverrides | list[Any], [], _quotas),
    )


def _top_level(data: bytes, read: _Decode) -> tuple[dict[str, Raw], str]:
    kind = dict[Any, Raw] | list[Raw]
    try:
        top = read(data, kind)
    except msgspec.DecodeError as error:
        # gflow ignores what follows a MessagePack value, and only this message tells where the value ends.
        if not (end := re.match(r"MessagePack .* trailing characters \(byte (\d+)\)", str(error))):
            raise
        top = read(data[: int(end[1])], kind)
    if isinstance(top, dict):
        return top, "a map"
    is_old = len(top) > 2 and _is_text(top[2], read)
    if is_old and len(top) not in (5, 7):
        raise msgspec.ValidationError(f"Expected an array of 5 or 7 values, got {len(top)}")
    return named(top, _KEYS_BEFORE_THE_SPLIT if is_old else _KEYS), f"a sequence of {len(top)}"


def _is_text(raw: Raw, read: _Decode) -> bool:
    try:
        read(raw, str)
    except msgspec.ValidationError:
        return False
    return True


def _split_jobs(specs: list[Raw], runtimes: list[Raw], read: _Decode) -> list[OldJob]:
    if len(specs) != len(runtimes):
        raise UnreadableState(f"is damaged (it has {len(specs)} job_specs but {len(runtimes)} job_runtimes)")
    spec_kind, runtime_kind = JobSpec | list[Any], JobRuntime | list[Any]
    jobs: list[OldJob] = []
    with _blaming(lambda: f"job record {len(jobs) + 1}: "):
        for spec, runtime in zip(specs, runtimes, strict=True):
            jobs.append((record(read(spec, spec_kind), JobSpec), record(read(runtime, runtime_kind), JobRuntime)))
    return jobs


def _whole_jobs(raws: list[Raw], read: _Decode) -> list[OldJob]:
    kind = dict[str, Any] | list[Any]
    jobs: list[OldJob] = []
    with _blaming(lambda: f"job record {len(jobs) + 1}: "):
        for raw in raws:
            job = read(raw, kind)
            if isinstance(job, list):
                is_newer = len(job) <= _SHARING_MODE_POSITION or isinstance(job[_SHARING_MODE_POSITION], str)
                job = named(job, records.JOB_FIELDS if is_newer else records.JOB_FIELDS_0_4_11)
            jobs.append((msgspec.convert(job, JobSpec), msgspec.convert(job, records.WholeJobRuntime)))
    return jobs


def _refuse_duplicates(noun: str, rising_ids: list[int]) -> None:
    for one, other in pairwise(rising_ids):
        if one == other:
            raise UnreadableState(f"is damaged (two {noun}s have the id {one})")


def _reservations(saved: list[OldReservation | list[Any]]) -> list[OldReservation]:
    return [record(reservation, OldReservation) for reservation in saved]


def _usage(saved: dict[str, records.OldUsage | list[Any]]) -> dict[str, FairShareUsage]:
    entries = {user: record(entry, records.OldUsage) for user, entry in saved.items()}
    for user, entry in entries.items():
        if not isfinite(entry.usage + entry.last_update) or entry.usage < 0:
            raise msgspec.ValidationError(f"the usage of {user} is {entry.usage}")
    return {user: FairShareUsage(entry.usage, entry.last_update) for user, entry in entries.items()}


def _limits(saved: OldLimits | list[Any] | None) -> QuotaLimits:
    values = msgspec.structs.astuple(record(saved or [], OldLimits))
    jobs, gpus, queued = (value and min(value, MAX_ID) for value in values)
    return QuotaLimits(jobs, gpus, queued)


def _quotas(saved: records.OldOverrides | list[Any]) -> Quotas:
    overrides = record(saved, records.OldOverrides)
    users, projects = (
        {name: limits for name, entry in entries.items() if (limits := _limits(entry)) != QuotaLimits()}
        for entries in (overrides.users, overrides.projects)
    )
    return Quotas(_limits(overrides.default_user), _limits(overrides.default_project), users, projects)
