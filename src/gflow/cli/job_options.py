"""The options that describe a job, shared by `gbatch`, its directives and `grun`, and their wire form.

Every default is None, so that an option from the command line can be told from one that a script may still set.
"""

from __future__ import annotations

import os
import time
from argparse import ArgumentTypeError, Namespace

from gflow.cli.parser import Parser, integer
from gflow.client.client import wire_duration, wire_time
from gflow.client.job_values import dependency_list, plain_text, warning_signal, working_directory
from gflow.model.errors import Invalid
from gflow.model.text.encoding import to_wire
from gflow.model.text.units import parse_duration, parse_gpus, parse_memory, parse_seconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json

DEPENDENCY_OPTIONS = ("depends_on", "depends_on_all", "depends_on_any")


def gpu_request(text: str) -> tuple[int, str | None]:
    """The number and the model."""
    try:
        return parse_gpus(text)
    except Invalid as error:
        raise ArgumentTypeError(str(error)) from None


def start_time(text: str) -> float:
    from gflow.model.text.times import parse_start

    return parse_start(text, time.time())


def add_job_options(parser: Parser) -> None:
    def flag(*names: str, help: str) -> None:
        group.add_argument(*names, action="store_true", default=None, help=help)

    group = parser.add_argument_group("resources")
    add = group.add_argument
    add("-g", "--gpus", "--gres", type=gpu_request, metavar="N", help="GPUs, as 2 or a100:2 (default 0)")
    add("--cpus", type=integer(), metavar="N", help="cores of its own, to which it is pinned")
    flag("--shared", help="share the GPUs with other shared jobs; needs --gpu-memory")
    add("--gpu-memory", "--max-gpu-mem", "--max-gpu-memory", type=parse_memory, metavar="SIZE", help="on each GPU")
    add("-m", "--memory", "--max-mem", "--max-memory", type=parse_memory, metavar="SIZE", help="such as 512M or 1.5G")
    add(
        "-t",
        "--time",
        "--time-limit",
        "--timelimit",
        type=parse_duration,
        metavar="T",
        help="such as 90 (minutes) or 2h",
    )
    add("--grace", type=lambda text: parse_seconds(text, "grace time"), metavar="SECS", help="from TERM to KILL")
    add("--signal", type=warning_signal, metavar="SIG@SECS", help="warn the job before its time limit: USR1@60")

    group = parser.add_argument_group("identity and order")
    add = group.add_argument
    add("-n", "-J", "--name", "--job-name", dest="name", help="the job is called gjob-ID-NAME")
    add("-P", "--project", type=plain_text, help="the project that it counts under")
    add("-c", "--conda-env", type=plain_text, metavar="ENV", help="activate this conda environment first")
    add("-p", "--priority", "--nice", type=integer(0, 255), metavar="N", help="0 to 255, higher first (default 10)")
    add("--begin", type=start_time, metavar="TIME", help="not before now+2h, 18:00 or 2030-01-31")
    one_of = group.add_mutually_exclusive_group().add_argument
    one_of("-d", "--depends-on", "--dependency", type=dependency_list, metavar="ID", help="7, @, sweep:7, afterany:7")
    one_of("--depends-on-all", type=dependency_list, metavar="IDS", help="after all of these have succeeded")
    one_of("--depends-on-any", type=dependency_list, metavar="IDS", help="after one of these has succeeded")
    flag("--no-auto-cancel", help="stay queued when the dependencies can no longer be met")


def job_of(options: Namespace) -> Json:
    if options.shared and not options.gpu_memory:
        raise Invalid("Shared jobs must set a GPU memory limit; add --gpu-memory, such as --gpu-memory 8G")
    umask = os.umask(0o077)
    os.umask(umask)
    job = {
        "run_dir": to_wire(working_directory()),
        "umask": umask,
        "gpus": options.gpus and options.gpus[0],
        "gpu_model": options.gpus and options.gpus[1],
        "cpus": options.cpus,
        "gpu_sharing_mode": "Shared" if options.shared else None,
        "gpu_memory_limit_mb": options.gpu_memory,
        "memory_limit_mb": options.memory,
        "time_limit": None if options.time is None else wire_duration(options.time),
        "grace_secs": options.grace,
        "warning_signal": options.signal,
        "run_name": options.name and to_wire(options.name),
        "project": options.project,
        "conda_env": options.conda_env,
        "priority": options.priority,
        "scheduled_at": None if options.begin is None else wire_time(options.begin),
        "dependencies": options.depends_on or options.depends_on_all or options.depends_on_any,
        "dependency_mode": "Any" if options.depends_on_any else None,
        "auto_cancel_on_dependency_failure": not options.no_auto_cancel,
    }
    return {name: value for name, value in job.items() if value is not None}
