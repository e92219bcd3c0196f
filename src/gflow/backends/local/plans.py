"""From a job to the plan that its shepherd follows: its variables, its program and its log."""

import os
import re

from gflow.backends.local.protocol import RUN_VARIABLE, Plan, Script
from gflow.model.job import Job
from gflow.model.shell import fill_command, fill_text, placeholders, plain_words
from gflow.model.text import from_bytes

_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT")
_OUR_PORT = "GFLOW_MASTER_PORT"
_PARAMETER_PREFIX = "GFLOW_PARAM_"


def base_environment(stored: bytes | None) -> dict[str, str]:
    """The submitter's variables, or the daemon's, less what the submitter had from being in a job itself."""
    if stored is None:
        environment = dict(os.environ)
    else:
        pairs = (entry.partition("=") for entry in from_bytes(stored).split("\0") if entry)
        environment = {name: value for name, _, value in pairs}
    if RUN_VARIABLE in environment:
        inherited_port = environment.pop(_OUR_PORT, None)
        for name, value in list(environment.items()):
            if name.startswith(_PARAMETER_PREFIX) or (name in _PORT_VARIABLES and value == inherited_port):
                del environment[name]
    return environment


def job_environment(job: Job, base: dict[str, str], mark: str, port: int | None) -> dict[str, str]:
    own_port = next((base[name] for name in _PORT_VARIABLES if base.get(name)), None)
    chosen = own_port or (port and str(port))
    return {
        **(dict.fromkeys(_PORT_VARIABLES, chosen) if chosen else {}),
        **base,
        **({_OUR_PORT: chosen} if chosen and not own_port else {}),
        **{_PARAMETER_PREFIX + name.upper(): value for name, value in job.parameters.items()},
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, job.gpu_ids or ())),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GFLOW_JOB_ID": str(job.id),
        "GFLOW_JOB_NAME": job.name,
        "GFLOW_ATTEMPT": str(job.attempt),
        "GFLOW_ARRAY_TASK_ID": str(job.task.index or 0),
        "PWD": from_bytes(job.spec.directory),
        RUN_VARIABLE: mark,
    }


def log_path(job: Job, logs: str) -> str | None:
    spec = job.spec
    if spec.terminal is not None:
        return None
    if spec.output is None:
        return os.path.join(logs, f"{job.id}.log")
    fields = {"j": job.id, "A": job.sweep, "a": job.task.index or 0, "x": job.name, "%": "%"}
    path = re.sub(r"%([jAax%])", lambda match: str(fields[match[1]]), from_bytes(spec.output))
    directory = spec.directory
    if spec.snapshot is not None:  # people look for their logs where they were, not in the frozen copy
        directory = spec.snapshot.source + directory.removeprefix(spec.snapshot.path)
    return os.path.join(from_bytes(directory), fill_text(path, job.parameters))


def _starts_its_log(job: Job) -> bool:
    """Whether the file may be emptied: not if an earlier run, or another task, may have written to it."""
    pattern = from_bytes(job.spec.output or b"%j")
    fields = set(re.findall(r"%(.)", pattern))
    if job.preemptions or fields & {"j", "x"}:
        return not job.preemptions
    task = job.task
    names_its_task = (task.index is None or "a" in fields) and placeholders(pattern) >= job.parameters.keys()
    return job.redone_from is None and names_its_task and (task.command is None or "a" in fields)


def plan_for(
    job: Job, environment: dict[str, str], script_text: bytes | None, run_path: str, logs: str, grace: int, tty: bool
) -> Plan:
    spec = job.spec
    script: Script | None = None
    command = None
    if spec.script is not None or script_text is not None:
        text = None if script_text is None else from_bytes(script_text)
        script = {"path": from_bytes(spec.script or b""), "text": text, "spare_path": f"{run_path}.script"}
        words: list[str] | None = [fill_text(from_bytes(argument), job.parameters) for argument in spec.arguments]
    else:
        command = from_bytes(job.filled_command or b"")
        words = plain_words(command)
        typed = plain_words(from_bytes(job.command or b"")) or []
        if len(typed) == 1 and " " in typed[0]:  # gflow's gbatch quotes shell text as if it were one word
            command = fill_command(typed[0], job.parameters)
    warning = spec.warning
    return {
        "record": f"{run_path}.record",
        "directory": from_bytes(spec.directory),
        "environment": environment,
        "umask": spec.umask,
        "conda_env": spec.conda_env,
        "command": command,
        "words": words,
        "script": script,
        "log": log_path(job, logs),
        "log_mode": "append" if not _starts_its_log(job) else "fresh" if spec.output is None else "truncate",
        "own_log": spec.output is None,
        "terminal": "lent" if spec.terminal is not None else "own" if tty else "none",
        "lender": None if spec.terminal is None else from_bytes(spec.terminal),
        "limit": spec.time_limit,
        "grace": grace,
        "warning": None if warning is None else (warning.signal, warning.lead_secs, warning.main_only),
    }
