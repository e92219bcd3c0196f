"""Telling why a job failed, from what the daemon recorded and from the end of its log."""

import re
import signal
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from gflow.model.job import Ending, Job
from gflow.model.results import Cause
from gflow.model.states import State
from gflow.model.text.units import format_memory, format_span

_LINES_SEARCHED, _LINE_CHARS, _SUMMARY_CHARS = 400, 500, 160


class _Sign(NamedTuple):
    cause: str
    pattern: str
    hint: str
    """May name the pattern's first group that matched, as {0}."""
    summary: str | None = None
    """Likewise. Without one, the line itself is the summary."""


_LESS_HOST_MEMORY = "Use less memory (fewer loader workers, smaller batches), or redo with a higher memory limit."
_FIND_THE_PROGRAM = "Check the command's spelling, and that its conda environment or PATH provides it."
_KILLED = (
    "It was killed from outside the queue, most often by the kernel when the machine's memory runs out. "
    + _LESS_HOST_MEMORY
)
_CRASHED = "Native code crashed. PYTHONFAULTHANDLER=1 shows where, for a Python program."
_SIGNS = (
    _Sign(
        "cuda_out_of_memory",
        r"(?:CUDA|HIP)(?: error:)? out of memory|torch\.(?:cuda\.)?OutOfMemoryError|CUDA_ERROR_OUT_OF_MEMORY"
        r"|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|OOM when allocating tensor"
        r"|RESOURCE_EXHAUSTED: Out of memory|cupy\.cuda\.memory\.OutOfMemoryError",
        "The GPU's memory ran out. Lower the batch size or sequence length, or use mixed precision or gradient"
        " checkpointing. An unchanged redo will most likely fail again.",
        "CUDA out of memory",
    ),
    _Sign(
        "host_out_of_memory",
        r"\b(?:_Array)?MemoryError\b|std::bad_alloc|can't allocate memory|Cannot allocate memory"
        r"|killed by signal: Killed|Detected \d+ oom[-_]kill event|task \d+: Out Of Memory",
        _LESS_HOST_MEMORY,
        "out of host memory",
    ),
    _Sign(
        "missing_module",
        r"No module named '?([\w.]+)",
        "The Python module {0} is not in the job's environment. Install it there, or redo in the right one.",
        "No module named '{0}'",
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
        "The program wanted a GPU that the job was not given. Redo with more GPUs; a job's GPUs are numbered from 0.",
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
        "A file was not found. Relative paths begin at the job's directory.",
    ),
    _Sign(
        "bad_arguments",
        r": error: (?:unrecognized arguments|the following arguments are required|argument )|^Error: No such option",
        "The program does not take these arguments. Redo it with the right command or parameters.",
    ),
    _Sign("permission_denied", r"Permission denied", "Check the file's owner and mode, then redo the job."),
    # From torchrun, of the first worker to end. An abort is left out, since its reason is printed above.
    _Sign("killed", r"failed \(exitcode: -9\) local_rank", _KILLED, "a worker was killed"),
    _Sign("crash", r"failed \(exitcode: -(?:4|7|8|11)\) local_rank", _CRASHED, "a worker crashed"),
)
_EXCEPTION = r"^[\w.]*(?:Error|Exception)(?::|$)"
_ANY_CLASS, _FRAME = re.compile(r"[\w.]+(?::|$)"), '  File "'
_SAYS_MORE_BELOW = r":$|Exception encountered when calling"
# These only report that another process failed, and come after its traceback.
_ECHO = r"ChildFailedError|CalledProcessError|ProcessExitedException|DistBackendError|DistNetworkError|gloo/transport"
_TORCHRUN = r"^[WE]\d{4} .* torch/distributed/elastic/multiprocessing/"
_HARMLESS = r"(?i)warn|^W\d{4} |^[-\d :.]+ [WI] "
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_SRUN = re.compile(r"srun: |(?:\[[-\dT:.]+\] |slurmstepd[\w.-]*: )error: \*\*\* ")
_RANK = re.compile(r"^(?:\[default\d+\]:)?(?:\[rank\d+\]: ?)?")
_ANY_SIGN = re.compile("|".join(sign.pattern for sign in _SIGNS))
_HINTS = {sign.cause: sign.hint for sign in _SIGNS} | {
    "exception": "The program raised an exception. Mend it, then redo the job.",
    "cancelled": "It was cancelled, so find out why before you redo it.",
    "stopped_early": "Its metrics showed that it was not worth going on with, so there is nothing to redo.",
    "time_limit": "Redo with a time limit longer than {0}, or resume from a checkpoint.",
    "diverged": "Try a lower learning rate, or clip the gradients.",
    "dependency_failed": "See why job {0} failed; a redo of it with cascade also brings this job back.",
    "system_error": "The queue could not run it to its end. Redo it once that is mended.",
    "gpu_fault": "The job was not at fault, so it can be redone as it is.",
    "unknown": "Its log may say why.",
}


def in_log(lines: Sequence[str]) -> Cause | None:
    """The last error counts, since a program may have survived earlier ones."""
    lines = [_RANK.sub("", line[:_LINE_CHARS]) for line in lines[-_LINES_SEARCHED:]]
    for at, line in reversed(list(enumerate(lines))):
        is_exception = re.search(_EXCEPTION, line) or _ends_a_traceback(lines, at)
        if not (is_exception or _ANY_SIGN.search(line)):
            continue
        if re.search(_ECHO, line) or (not is_exception and re.search(_HARMLESS, line)):
            continue
        evidence = line.strip()
        if is_exception and re.search(_SAYS_MORE_BELOW, evidence):
            below = next(filter(None, map(str.strip, lines[at + 1 :])), "")
            evidence = f"{evidence} {below}".strip()[:_LINE_CHARS]
        summary = evidence if len(evidence) <= _SUMMARY_CHARS else evidence[: _SUMMARY_CHARS - 1] + "…"
        for sign in _SIGNS:
            if match := re.search(sign.pattern, line):
                subject = next(iter(match.groups()), None)
                return Cause(sign.cause, sign.summary.format(subject) if sign.summary else summary, evidence, subject)
        if is_exception:
            return Cause("exception", summary, evidence)
    return None


def _ends_a_traceback(lines: Sequence[str], at: int) -> bool:
    """For a class with any name, such as StopIteration. A frame has a line of source below it, and one of carets."""
    frame = lines[max(0, at - 3) : at]
    has_frame = any(line.startswith(_FRAME) for line in frame) and frame[-1].startswith(" ")
    return has_frame and _ANY_CLASS.match(lines[at]) is not None


def _last_words(lines: Sequence[str]) -> str | None:
    """The program's own, which come before torchrun's or srun's report."""
    own = list(takewhile(lambda line: not re.search(_TORCHRUN, line[:_LINE_CHARS]), lines[-_LINES_SEARCHED:]))
    return next((line.strip()[:_LINE_CHARS] for line in reversed(own) if line.strip() and not _SRUN.match(line)), None)


def is_for_the_log_to_explain(ending: Ending) -> bool:
    return ending.began and ending.exit_code != 0 and not (ending.error or ending.stopped or ending.timed_out)


def of_ending(ending: Ending, logs: Sequence[Sequence[str]]) -> Cause | None:
    """Takes the last lines of each log, the likeliest first. With no sign in any, it keeps the last line."""
    if ending.out_of_memory:
        return Cause("host_out_of_memory", "out of host memory")
    last = next(filter(None, map(_last_words, logs)), None)
    return next(filter(None, map(in_log, logs)), Cause("unknown", "", last) if last else None)


def _exit(job: Job) -> str | None:
    if job.signal is None:
        return None if job.exit_code is None else f"it exited with code {job.exit_code}"
    name = signal.Signals(job.signal).name if job.signal in tuple(signal.Signals) else "a real-time signal"
    return f"it was ended by signal {job.signal} ({name})"


def ending_of(job: Job) -> str:
    """Why an ended job ended."""
    if job.error is not None:
        return job.error
    if job.state is State.TIMEOUT:
        return f"it reached its time limit of {format_span(job.spec.time_limit or 0)}"
    if job.state is State.CANCELLED:
        return "it was cancelled by request"
    if (job.exit_code == 0) != (job.state is State.FINISHED):
        return f"it was marked as {job.state.lower()}"
    suspects = [each.text for each in job.measured.alerts if each.kind == "suspect_gpu"] if job.measured else []
    return "; ".join([_exit(job) or "its result is unknown", *suspects])


def cause_of(job: Job, may_read_log: bool) -> Cause | None:
    """Of a job that has ended without success, or has diverged."""
    if job.state is State.FINISHED and may_read_log and (sign := job.divergence):
        return Cause("diverged", "it diverged", sign)
    if job.is_live or job.state is State.FINISHED:
        return None
    ending, stored = ending_of(job), job.results.cause if job.results else None
    stored = stored if stored and (may_read_log or stored.evidence is None) else None
    if job.state is State.TIMEOUT:
        return Cause("time_limit", ending, subject=format_span(job.spec.time_limit or 0))
    if job.failed_dependency is not None:
        return Cause("dependency_failed", ending, subject=str(job.failed_dependency))
    if job.state is State.CANCELLED:
        return (stored or Cause("stopped_early", ending)) if job.stopped_early else Cause("cancelled", ending)
    if stored and stored.kind != "unknown":
        return stored
    return Cause(_kind_by_status(job), ending, stored.evidence if stored else None)


def _kind_by_status(job: Job) -> str:
    code = job.exit_code or 0
    ended_by = job.signal or code - 128  # as a shell reports its child's signal
    if code == 127:
        return "command_not_found"
    if job.error is not None:
        return "system_error"
    return "killed" if ended_by == signal.SIGKILL else "crash" if ended_by in _CRASHES else "unknown"


def hint_for(job: Job, cause: Cause) -> str:
    hint, limit_mb = _HINTS.get(cause.kind, _HINTS["unknown"]).format(cause.subject), job.spec.memory_mb
    return (
        f"Its limit was {format_memory(limit_mb)}. {hint}" if cause.kind == "host_out_of_memory" and limit_mb else hint
    )


def in_words(job: Job, cause: Cause | None) -> str:
    """What to add to the sentence about its end."""
    if cause is None or cause.evidence is None:
        return ""
    if job.stopped_early:
        return f" By then, {cause.evidence}."
    if cause.summary == ending_of(job):
        return f" Its log ends with: {cause.evidence}"
    return f" Cause: {cause.evidence.rstrip('.')}. {hint_for(job, cause)}"
