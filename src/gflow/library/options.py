"""Keyword options, named as gbatch's are, and their wire form."""

from __future__ import annotations

import operator
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from math import ceil
from time import time as now
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from gflow.client import job_values
from gflow.client.client import wire_duration, wire_time
from gflow.library.job import Job
from gflow.model.errors import Invalid
from gflow.model.limits import MAX_ID
from gflow.model.notifications import ENDINGS, JOB_EVENTS, is_address
from gflow.model.text.encoding import to_wire
from gflow.model.text.parameters import NAME_RULE, is_name, refuse_case_twins
from gflow.model.text.times import parse_start
from gflow.model.text.units import parse_duration, parse_gpus, parse_memory, parse_seconds

if TYPE_CHECKING:
    from gflow.client.client import Json

Path: TypeAlias = str | os.PathLike[str]
Command: TypeAlias = str | Sequence[Path | int | float]
Jobs: TypeAlias = Job | int | str | Iterable[Job | int | str]


class JobChanges(TypedDict, total=False):
    """The options that can be changed while a job waits."""

    gpus: int | str | None
    cpus: int | None
    gpu_memory: int | str | None
    memory: int | str | None
    time: str | timedelta | None
    priority: int | None
    conda_env: str | None
    depends_on: Jobs | None
    depends_on_any: Jobs | None
    auto_cancel: bool | None
    max_concurrent: int | None
    max_retries: int | None
    preemptible: bool | None
    requeue: bool | None
    cluster: str | None


class JobOptions(JobChanges, total=False):
    """What a job asks for. None is the same as leaving an option out."""

    shared: bool | None
    grace: float | str | timedelta | None
    signal: int | str | None
    name: str | None
    project: str | None
    begin: str | datetime | timedelta | None
    hold: bool | None
    retry_on: str | Iterable[Literal["failure", "timeout"]] | None
    retry_delay: float | str | timedelta | None
    output: Path | None
    error: Path | None
    cwd: Path | None
    env: Mapping[str, str | None] | None
    nodes: int | None
    export: str | Iterable[str] | None
    notify_email: str | Iterable[str] | None
    notify_on: str | Iterable[str] | None


def whole(value: Any, highest: int = MAX_ID) -> int:
    """Takes NumPy's integers too."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= operator.index(value) <= highest:
        raise Invalid(f"{value!r} is not a whole number from 0 to {highest}")
    return operator.index(value)


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise Invalid(f"{value!r} is not text")
    try:
        to_wire(text)
    except UnicodeEncodeError:
        raise Invalid(f"{value!r} is not valid Unicode") from None
    return text


def _name(value: object) -> str:
    return job_values.plain_text(_text(value))


def _flag(value: object) -> bool:
    if value not in (True, False):
        raise Invalid(f"{value!r} is neither True nor False")
    return bool(value)


def names(value: object) -> list[str]:
    """From a comma list or an iterable."""
    each = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    return [_name(word).strip() for word in each]


def _seconds(value: object) -> int:
    if isinstance(value, str):
        return parse_seconds(value, "duration")
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e15:
        raise Invalid(f"{value!r} is not a duration; give seconds, text such as '2m', or a timedelta")
    return parse_seconds(str(ceil(seconds)), "duration")


def _time_limit(value: object) -> Json:
    if not isinstance(value, str | timedelta):  # gbatch would read minutes, and a Python programmer seconds
        raise Invalid(f"{value!r} has no unit; give text such as '90s' or '2h', or a timedelta")
    return wire_duration(parse_duration(value) if isinstance(value, str) else _seconds(value))


def _memory(value: object) -> int:
    return parse_memory(value if isinstance(value, str) else str(whole(value)))


def _begin(value: object) -> Json:
    if isinstance(value, datetime):
        return wire_time(max(value.timestamp(), 0))
    if isinstance(value, timedelta):
        return wire_time(now() + _seconds(value))
    if not isinstance(value, str):
        raise Invalid(f"{value!r} is not a time; give a datetime, a timedelta, or text such as '18:00'")
    return wire_time(parse_start(value, now()))


def _choices(value: object, known: Sequence[str], what: str) -> list[str]:
    words = dict.fromkeys(word.lower() for word in names(value))
    if unknown := words.keys() - known:
        raise Invalid(f"Unknown {what} {min(unknown)!r}; use {', '.join(known)}")
    return list(words)


def _addresses(value: object) -> list[str]:
    addresses = dict.fromkeys(names(value))
    for address in addresses:
        if not is_address(address):
            raise Invalid(f"{address!r} is not an address, such as name@example.org")
    return list(addresses)


def references(jobs: object) -> list[int | str]:
    """Each is an id, or text in the form that the commands take."""
    if isinstance(jobs, str | bytes) or not isinstance(jobs, Iterable):
        jobs = [jobs]
    try:
        return [job.id if isinstance(job, Job) else job if isinstance(job, str) else whole(job) for job in jobs]
    except Invalid as error:
        raise Invalid(f"{error}; name a job by its Job, its id, or text such as '1-3' or 'sweep:@'") from None


def _dependencies(value: object) -> list[str]:
    return [word for reference in references(value) for word in job_values.dependency_list(str(reference))]


def _variables(value: object) -> dict[bytes, bytes | None]:
    if not isinstance(value, Mapping):
        raise Invalid(f"A {type(value).__name__} is not a mapping of names to values")
    for name, text in value.items():
        if not _text(name) or "=" in name:
            raise Invalid(f"{name!r} is not the name of a variable")
        if not isinstance(text, str | os.PathLike | None):
            raise Invalid(f"The value of {name} is not text")
    return {os.fsencode(name): None if text is None else os.fsencode(text) for name, text in value.items()}


def _exports(value: object) -> list[str]:
    if not all(map(is_name, exported := names(value))):
        raise Invalid("List only the names of variables, and give their values in env")
    return exported


def _gpus(value: object) -> Json:
    count, model = parse_gpus(value) if isinstance(value, str) else (whole(value), None)
    return {"gpus": count, **({"gpu_model": None if model == "any" else model} if model else {})}


# An option's field on the wire, and what makes its value. Without a field, the function gives several.
_OPTIONS: dict[str, tuple[str | None, Callable[[object], Any]]] = {
    "gpus": (None, _gpus),
    "cpus": ("cpus", whole),
    "shared": ("gpu_sharing_mode", lambda value: "Shared" if _flag(value) else "Exclusive"),
    "gpu_memory": ("gpu_memory_limit_mb", _memory),
    "memory": ("memory_limit_mb", _memory),
    "time": ("time_limit", _time_limit),
    "grace": ("grace_secs", _seconds),
    "signal": ("warning_signal", lambda v: job_values.warning_signal(v if isinstance(v, str) else str(whole(v)))),
    "name": ("run_name", lambda value: to_wire(_text(value))),
    "project": ("project", _name),
    "conda_env": ("conda_env", _name),
    "priority": ("priority", lambda value: whole(value, 255)),
    "begin": ("scheduled_at", _begin),
    "depends_on": (None, lambda value: {"dependencies": _dependencies(value), "dependency_mode": "All"}),
    "depends_on_any": (None, lambda value: {"dependencies": _dependencies(value), "dependency_mode": "Any"}),
    "auto_cancel": ("auto_cancel_on_dependency_failure", _flag),
    "max_concurrent": ("max_concurrent", whole),
    "max_retries": ("max_retries", whole),
    "retry_on": ("retry_on", lambda value: _choices(value, ("failure", "timeout"), "cause")),
    "retry_delay": ("retry_delay_secs", _seconds),
    "preemptible": ("preemptible", _flag),
    "requeue": ("requeue", _flag),
    "hold": ("hold", _flag),
    "output": ("output", lambda value: to_wire(_text(value))),
    "error": ("error_output", lambda value: to_wire(_text(value))),
    "cluster": ("cluster", _name),
    "nodes": ("nodes", whole),
    "export": ("export", _exports),
    # `CheckedOptions` takes these out again.
    "notify_email": ("emails", _addresses),
    "notify_on": ("events", lambda value: _choices(value, JOB_EVENTS, "event")),
    "cwd": ("cwd", _text),
    "env": ("env", _variables),
}
_CLEARABLE = ("gpu_memory", "memory", "time", "conda_env", "max_concurrent", "max_retries", "cluster")


def _fields(options: Mapping[str, object], known: frozenset[str]) -> Json:
    fields: Json = {}
    for name, value in options.items():
        if name not in known:
            from difflib import get_close_matches

            choices = get_close_matches(name, known, 1, 0.55) or sorted(known)
            raise TypeError(f"There is no option {name!r} here; use {', '.join(choices)}")
        if value is not None:
            field, convert = _OPTIONS[name]
            try:
                fields |= convert(value) if field is None else {field: convert(value)}
            except Invalid as error:
                raise Invalid(f"{name}: {error}") from None
    if options.get("depends_on") is not None and options.get("depends_on_any") is not None:
        raise Invalid("depends_on and depends_on_any exclude each other; give one of them")
    return fields


def changes_of(changes: Mapping[str, object]) -> Json:
    """Here None removes a limit, or the dependencies."""
    fields = _fields(changes, JobChanges.__optional_keys__)
    for name in (name for name, value in changes.items() if value is None):
        if name.startswith("depends_on"):
            fields.setdefault("dependencies", [])
        elif name in _CLEARABLE:
            fields[_OPTIONS[name][0] or name] = None
        else:
            raise Invalid(f"{name} cannot be removed; give it a value, or leave it out")
    return fields


def command_text(command: object) -> object:
    """On the wire every command is shell text."""
    if isinstance(command, str):
        text = _text(command)
    elif isinstance(command, Sequence) and not isinstance(command, bytes):
        text = shlex.join(str(word) if isinstance(word, int | float) else _text(word) for word in command)
    else:
        raise Invalid(f"{command!r} is not a command; give shell text or a list of words")
    if not text.strip():
        raise Invalid("The command is empty")
    return to_wire(text)


def parameters_of(values: object) -> Json:
    if not isinstance(values, Mapping):
        raise Invalid(f"{values!r} is not a mapping of parameters, such as {{'lr': 0.1}}")
    for name in values:
        if not (isinstance(name, str) and is_name(name)):
            raise Invalid(f"Invalid parameter name {name!r}; {NAME_RULE}")
    refuse_case_twins(values)
    return {name: to_wire(_text(str(value))) for name, value in values.items()}


class CheckedOptions:
    """Checked options. The directory and the environment are the caller's at each submission."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._fields = _fields(options, JobOptions.__optional_keys__)
        self._cwd: str | None = self._fields.pop("cwd", None)
        self._env: dict[bytes, bytes | None] = self._fields.pop("env", {})
        emails, events = self._fields.pop("emails", None), self._fields.pop("events", None)
        if emails:
            self._fields["notifications"] = {"emails": emails, "events": events or list(ENDINGS)}
        elif events:
            raise Invalid("notify_on: without notify_email no mail is sent; add that")
        if options.get("shared") and not self._fields.get("gpu_memory_limit_mb"):
            raise Invalid("Shared jobs must set a GPU memory limit; add gpu_memory, such as gpu_memory='8G'")

    def job(self) -> Json:
        directory = self._cwd or ""
        if not os.path.isabs(directory):
            directory = os.path.join(job_values.working_directory(), directory).rstrip("/") or "/"
        if not os.path.isdir(directory) and "cluster" not in self._fields:
            raise Invalid(f"cwd: there is no directory {directory!r}")
        defaults = {"run_dir": to_wire(directory), "umask": _umask(), "auto_cancel_on_dependency_failure": True}
        return defaults | self._fields

    def environment(self) -> dict[bytes, bytes]:
        return {name: value for name, value in {**os.environb, **self._env}.items() if value is not None}


def _umask() -> int:
    """Setting it to learn it would touch the files that other threads are making, so that comes last."""
    try:
        with open("/proc/self/status", "rb") as status:
            return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
    except (OSError, StopIteration):
        os.umask(umask := os.umask(0o077))
        return umask
