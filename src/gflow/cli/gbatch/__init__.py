"""gbatch: submit jobs."""

from __future__ import annotations

import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence

from gflow.cli import program
from gflow.cli.gbatch import directives
from gflow.cli.gbatch.options import make_parser
from gflow.cli.gbatch.tasks import TaskValues, tasks_of
from gflow.cli.gbatch.work import Work, work_of
from gflow.cli.job_options import job_of
from gflow.cli.parser import Parser
from gflow.cli.submitting import submit
from gflow.client.client import ApiClient
from gflow.client.job_values import working_directory
from gflow.model.notifications import ENDINGS
from gflow.model.text.encoding import printable, to_wire
from gflow.model.text.templates import fill_command, fill_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json


def _picks_its_own_gpus(text: str) -> bool:
    return "CUDA_VISIBLE_DEVICES=" in text and bool(re.search(r"(?m)^[^#\n]*CUDA_VISIBLE_DEVICES=[\"']?\d", text))


def _job(options: Namespace, work: Work, is_many: bool) -> Json:
    if options.conda_env is None and work.text is None:
        active = os.environ.get("CONDA_DEFAULT_ENV", "")
        options.conda_env = active if active.isprintable() else None
    job = job_of(options)
    extras = {
        "command": to_wire(work.command) or None,
        "script": work.path and to_wire(work.path),
        "script_text": work.text and to_wire(work.text),
        "arguments": list(map(to_wire, work.arguments)),
        "output": options.output and to_wire(options.output),
        "max_concurrent": options.max_concurrent if is_many else None,
        "max_retries": options.max_retries,
        "retry_on": options.retry_on,
        "retry_delay_secs": options.retry_delay,
        "preemptible": options.preemptible,
        "requeue": options.requeue,
        "hold": options.hold,
        "error_output": options.error and to_wire(options.error),
        "cluster": options.cluster,
        "nodes": options.nodes,
        "export": options.export,
        "auto_close_tmux": options.auto_close,
    }
    if options.notify_email:
        emails, events = dict.fromkeys(options.notify_email), dict.fromkeys(options.notify_on or ENDINGS)
        extras["notifications"] = {"emails": list(emails), "events": list(events)}
    elif options.notify_on:
        program.warn(["without --notify-email no mail is sent"])
    if (options.retry_on or options.retry_delay) and not options.max_retries:
        program.warn(["without --max-retries the job is not retried"])
    if _picks_its_own_gpus(work.text or work.command):
        program.warn(["the job sets CUDA_VISIBLE_DEVICES itself and may take another job's GPU; use --gpus alone"])
    return job | {name: value for name, value in extras.items() if value is not None}


def _show_dry_run(options: Namespace, work: Work, tasks: list[TaskValues] | None) -> None:
    kind = "1 batch job" if tasks is None else f"{len(tasks)} {'array' if options.array else 'batch'} job(s)"
    print(f"Would submit {kind}:")
    for number, task in enumerate(tasks or [TaskValues()], 1):
        if work.text is None:
            what = fill_command(task.command or work.command, task.parameters)
        else:
            arguments = shlex.join(fill_text(argument, task.parameters) for argument in work.arguments)
            values = " ".join(f"{name}={value}" for name, value in task.parameters.items())
            what = " ".join(filter(None, [work.path or "<stdin>", arguments, values and f"[{values}]"]))
        index = f", task_id: {task.index}" if options.array else ""
        print(f"  [{number}] {printable(what)} (GPUs: {options.gpus[0] if options.gpus else 0}{index})")


def _submit(client: ApiClient, options: Namespace, work: Work, job: Json, tasks: list[Json] | None) -> Json:
    if not options.snapshot:
        return submit(client, job, tasks, dict(os.environb))
    from gflow.cli.gbatch.in_snapshot import submit_frozen

    return submit_frozen(client, job, tasks, work.path)


def _announce(reply: Json, parsable: bool) -> None:
    jobs = reply["jobs"]
    if parsable:
        sys.stdout.write("".join(f"{job['id']}\n" for job in jobs))
        return
    if reply["group_id"]:
        print(f"Submitted {len(jobs)} batch jobs with group_id: {reply['group_id']}")
        print(f"  (You can update the limit with: gctl set-limit {jobs[0]['id']} <N>)")
    sys.stdout.write("".join(f"Submitted batch job {job['id']} ({job['run_name']})\n" for job in jobs))


def _run(parser: Parser, words: list[str]) -> int:
    if words[:1] == ["new"]:
        from gflow.cli.gbatch.template import write_template

        if len(words) != 2 or words[1].startswith("-"):
            parser.error("gbatch new takes one name, and writes NAME.sh")
        write_template(words[1])
        return 0
    flags, command = parser.split_command(words)
    options = parser.parse_args(flags)
    if options.commands is not None and command:
        parser.error("--commands takes the place of a command; give one or the other")
    if options.commands is None and not command and (sys.stdin is None or sys.stdin.isatty()):
        parser.error("give a command or a script")
    if sys.stdin is None and "-" in (options.commands, *command[:1]):
        parser.error("- stands for standard input, which is closed")
    work = Work() if options.commands is not None else work_of(command, working_directory())
    if work.text is not None:
        directives.apply(parser, options, work.text, command[0] if work.path else "standard input")
    tasks = tasks_of(options, work)
    job = _job(options, work, is_many=tasks is not None)
    client = program.client_for(options)
    if options.dry_run:
        _show_dry_run(options, work, tasks)
        return 0
    wire_tasks = None if tasks is None else [task.wire(options.name_template) for task in tasks]
    reply = _submit(client, options, work, job, wire_tasks)
    _announce(reply, options.parsable)
    if not options.wait:
        return 0
    from gflow.cli.waiting import wait_for

    sys.stdout.flush()
    return wait_for(client, f"{reply['jobs'][0]['id']}-{reply['jobs'][-1]['id']}", patient=True)


def main(words: Sequence[str] | None = None) -> int:
    parser = make_parser()
    return program.run(parser, words, lambda words: _run(parser, words))
