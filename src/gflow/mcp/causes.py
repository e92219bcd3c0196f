"""Telling why a job failed, from what the daemon recorded and from the end of its log."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from gflow.client import wire
from gflow.model.options import seconds_of
from gflow.model.states import State
from gflow.model.text.logs import CUDA_OUT_OF_MEMORY
from gflow.model.text.units import format_memory, format_span

_LINES_SEARCHED, _LINE_CHARS = 400, 500


class Cause(NamedTuple):
    name: str
    evidence: str
    hints: list[str]


class _Sign(NamedTuple):
    cause: str
    pattern: str
    hint: str
    """May name the pattern's first group that matched, as {0}."""


_LESS_HOST_MEMORY = "Use less memory (fewer loader workers, smaller batches), or redo with a higher memory_limit_mb."
_FIND_THE_PROGRAM = "Check the command's spelling, and that conda_env or PATH provides it."
_SIGNS = (
    _Sign(
        "cuda_out_of_memory",
        CUDA_OUT_OF_MEMORY,
        "The GPU's memory ran out. Lower the batch size or sequence length, or use mixed precision or gradient"
        " checkpointing. An unchanged redo will most likely fail again.",
    ),
    _Sign(
        "host_out_of_memory",
        r"\b(?:_Array)?MemoryError\b|std::bad_alloc|can't allocate memory|Cannot allocate memory"
        r"|killed by signal: Killed",
        _LESS_HOST_MEMORY,
    ),
    _Sign(
        "missing_module",
        r"No module named '?([\w.]+)",
        "The Python module {0} is not in the job's environment. Install it there, or redo with the right conda_env.",
    ),
    _Sign(
        "missing_library",
        r"([\w.+-]{1,100}): cannot open shared object file",
        "The library {0} was not found. Install it, or set LD_LIBRARY_PATH in the command.",
    ),
    _Sign("command_not_found", r": (?:command )?not found$", _FIND_THE_PROGRAM),
    _Sign(
        "no_gpu",
        r"No CUDA GPUs are available|no CUDA-capable device|CUDA_ERROR_NO_DEVICE|invalid device ordinal",
        "The program wanted a GPU that the job was not given. Redo with more gpus; a job's GPUs are numbered from 0.",
    ),
    _Sign("disk_full", r"No space left on device|Disk quota exceeded", "Free some disk space, then redo the job."),
    _Sign(
        "port_in_use",
        r"[Aa]ddress already in use|EADDRINUSE",
        "Another process has the port. Let the program choose a free one, then redo the job.",
    ),
    _Sign(
        "missing_file",
        r"FileNotFoundError|No such file or directory",
        "A file was not found. Relative paths begin at the job's run_dir.",
    ),
    _Sign("permission_denied", r"Permission denied", "Check the file's owner and mode, then redo the job."),
)
_EXCEPTION = r"^(?:\[rank\d+\]: )?[\w.]*(?:Error|Exception)(?::|$)"
# These only report that another process failed, and come after its traceback.
_ECHO = r"ChildFailedError|CalledProcessError|ProcessExitedException|DistBackendError|DistNetworkError"
_HARMLESS = r"(?i)warn|^W\d{4} |^[-\d :.]+ [WI] "
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)


def _in_log(lines: Sequence[str]) -> Cause | None:
    """The last error counts, since a program may have survived earlier ones."""
    for whole in reversed(lines[-_LINES_SEARCHED:]):
        line = whole[:_LINE_CHARS]
        is_exception = re.search(_EXCEPTION, line)
        if re.search(_ECHO, line) or (not is_exception and re.search(_HARMLESS, line)):
            continue
        for sign in _SIGNS:
            if match := re.search(sign.pattern, line):
                return Cause(sign.cause, line.strip(), [sign.hint.format(*match.groups())])
        if is_exception:
            return Cause("exception", line, ["The program raised an exception. Mend it, then redo the job."])
    return None


def _in_record(job: wire.JobForm) -> Cause | None:
    detail, reason = job["detail"] or "", job["reason"]
    if job["state"] == State.TIMEOUT:
        limit = f" than {format_span(seconds_of(job['time_limit']))}" if job["time_limit"] else ""
        return Cause("time_limit", detail, [f"Redo with a time_limit_secs longer{limit}, or resume from a checkpoint."])
    if isinstance(reason, dict) and "DependencyFailed" in reason:
        hint = f"Triage job {reason['DependencyFailed']}; a redo of it with cascade also brings this job back."
        return Cause("dependency_failed", detail, [hint])
    if job["state"] == State.CANCELLED:
        return Cause("cancelled", detail, ["It was cancelled, so find out why before you redo it."])
    if detail.startswith("out of memory"):
        limit = f"Its limit was {format_memory(job['memory_limit_mb'])}. " if job["memory_limit_mb"] else ""
        return Cause("host_out_of_memory", detail, [limit + _LESS_HOST_MEMORY])
    return None


def _in_status(job: wire.JobForm) -> Cause:
    detail, code = job["detail"] or "", job["exit_code"] or 0
    ended_by = job["signal"] or code - 128  # as a shell reports its child's signal
    if code == 127:
        return Cause("command_not_found", detail, [_FIND_THE_PROGRAM])
    if isinstance(job["reason"], dict):
        return Cause("system_error", detail, [f"The queue could not run it to its end: {detail}."])
    if ended_by == signal.SIGKILL:
        hint = "It was killed from outside the queue, most often by the kernel when the machine's memory runs out."
        return Cause("killed", detail, [hint, _LESS_HOST_MEMORY])
    if ended_by in _CRASHES:
        return Cause("crash", detail, ["Native code crashed. PYTHONFAULTHANDLER=1 shows where, for a Python program."])
    return Cause("unknown", detail, ["No common cause was recognised; read more with get_job_log."])


def cause_of(job: wire.JobForm, lines: Sequence[str]) -> Cause:
    """For a job that has ended without success."""
    return _in_record(job) or _in_log(lines) or _in_status(job)
