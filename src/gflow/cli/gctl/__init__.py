"""gctl: GPUs, limits, reservations, quotas and upkeep. Each subcommand's code is imported only when it runs."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

from gflow.cli import program
from gflow.cli.parser import Parser, integer
from gflow.model.text.units import parse_length
from gflow.model.text.values import parse_name

_Options = Callable[[Parser], None]


def _add_gpu_set(parser: Parser) -> None:
    parser.add_argument("gpus", metavar="GPUS", help="indices, such as 0,2 or 0-3; or all")


def _add_process(parser: Parser) -> None:
    parser.add_argument("--gpu", type=integer(), required=True, metavar="INDEX")
    parser.add_argument("--pid", type=integer(), required=True)


def _add_gpus(parser: Parser) -> None:
    parser.add_argument("gpus", metavar="GPUS", help="indices, such as 1 or 0-3; or a UUID")


def _add_drain(parser: Parser) -> None:
    parser.add_argument("--by", metavar="TIME", help="be empty by this time; jobs that end before it still start")
    parser.add_argument("--reason", metavar="TEXT", help="why, for everyone to see")
    parser.add_argument("--wait", action="store_true", help="return when the machine is empty")


def _add_gpus_to_drain(parser: Parser) -> None:
    _add_gpus(parser)
    parser.add_argument("--reason", metavar="TEXT", help="why, for whoever finds it drained")


def _add_gpus_to_forget(parser: Parser) -> None:
    parser.add_argument(
        "gpus", nargs="?", metavar="GPUS", help="a UUID, or the last index (default: all that are missing)"
    )


def _add_group_limit(parser: Parser) -> None:
    parser.add_argument("group", metavar="JOB", help="a job id, @, sweep:ID or the group's UUID")
    parser.add_argument("limit", type=integer(), metavar="N", help="jobs at once; 0 pauses the group")


def _add_zone(parser: Parser) -> None:
    parser.add_argument("--timezone", metavar="ZONE", help="such as Europe/Berlin (default: the config's, or local)")


def _add_new_reservation(parser: Parser) -> None:
    add = parser.add_argument
    add("--user", required=True, help="the user who gets the GPUs")
    one_of = parser.add_mutually_exclusive_group(required=True).add_argument
    one_of("--gpus", type=integer(), metavar="N", help="reserve this many GPUs, whichever they are")
    one_of("--gpu-spec", metavar="INDICES", help="these GPUs, such as 0,2 or 0-3")
    add("--start", required=True, metavar="TIME", help="now, now+2h, 18:00, '2030-01-31 18:00' or RFC 3339")
    add("--duration", required=True, help="such as 90m, 2h30m or 1d12h")
    _add_zone(parser)


def _add_reservation_filters(parser: Parser) -> None:
    add = parser.add_argument
    add("--user", help="only this user's")
    add("--status", type=str.lower, help="pending, active, completed or cancelled")
    add("--active", action="store_true", help="only those in force now")
    add("--timeline", action="store_true", help="draw a chart")
    add("--range", help="the chart's span from now: 48h, -24h or -24h:+24h")
    add("--from", dest="since", metavar="TIME", help="where the chart begins")
    add("--to", dest="until", metavar="TIME", help="where the chart ends")
    _add_zone(parser)


def _add_id(parser: Parser) -> None:
    parser.add_argument("id", type=integer(), metavar="ID")


def _add_reservation_to_show(parser: Parser) -> None:
    _add_id(parser)
    _add_zone(parser)


def _add_quota_subject(parser: Parser) -> None:
    add = parser.add_argument
    add("--user", help="one user")
    add("--project", help="one project")
    add("--default-user", action="store_true", help="each user with no limit of their own")
    add("--default-project", action="store_true", help="each project with no limit of its own")


def _quota_limit(text: str) -> int | str:
    return "unlimited" if text.lower() == "unlimited" else integer()(text)


def _hours(text: str) -> float | str:
    if text.lower() == "unlimited":
        return "unlimited"
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ArgumentTypeError(f"{text!r} is neither a number, such as 500, nor unlimited")
    return float(text) if "." in text else int(text)


def _add_quota(parser: Parser) -> None:
    _add_quota_subject(parser)
    for name, what in (("running-jobs", "jobs"), ("running-gpus", "GPUs"), ("queued-jobs", "waiting jobs")):
        parser.add_argument(f"--max-{name}", type=_quota_limit, metavar="N", help=f"{what} at once, or unlimited")
    parser.add_argument("--gpu-hours", type=_hours, metavar="N", help="a budget for each week or month, or unlimited")
    parser.add_argument("--per", choices=("week", "month"), help="the budget's period (default: month)")


def _add_backup(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="where the copy goes; gflowd restore reads it")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def _add_prune(parser: Parser) -> None:
    parser.add_argument(
        "--older-than", required=True, metavar="AGE", help="jobs that ended this long ago, such as 90d or 12h"
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")


def _add_notify_test(parser: Parser) -> None:
    parser.add_argument("--to", metavar="ADDRESS", help="send the mail here, and not to the configured addresses")


def _add_new_token(parser: Parser) -> None:
    parser.add_argument("--user", type=parse_name, help="the account that it acts as (default: yours)")
    parser.add_argument("--label", type=parse_name, metavar="TEXT", help="what it is for")


def _add_cluster(parser: Parser) -> None:
    parser.add_argument("cluster", type=parse_name, metavar="NAME", help="as in [clusters.NAME]")


def _add_cluster_test(parser: Parser) -> None:
    _add_cluster(parser)
    add = parser.add_argument
    add("--gpus", type=integer(), default=0, metavar="N", help="for a partition that takes no job without (default 0)")
    add("--project", type=parse_name, help="if this queue requires one")
    add(
        "--timeout",
        type=partial(parse_length, what="time"),
        default=900,
        metavar="TIME",
        help="when to give up (default 15m)",
    )


_FAMILIES = {
    "cluster": "try a Slurm cluster",
    "notify": "test notifications by webhook, mail and chat",
    "token": "manage tokens for access from other machines",
    "gpu": "take GPUs out of service, and bring them back",
    "gpu-process": "let jobs use a GPU in spite of an outside process",
    "reserve": "set GPUs aside for a user",
    "quota": "limit what users and projects run and queue",
}
# Words, function, options, summary.
_COMMANDS: tuple[tuple[str, str, _Options | None, str], ...] = (
    ("set-gpus", "gpus.allow", _add_gpu_set, "choose the GPUs that jobs may use"),
    ("show-gpus", "gpus.show", None, "print one line for each GPU"),
    ("gpu drain", "gpus.drain", _add_gpus_to_drain, "start no more jobs on a GPU, so that it can be reset"),
    ("gpu resume", "gpus.resume", _add_gpus, "put a drained or suspect GPU back in service"),
    ("gpu forget", "gpus.forget", _add_gpus_to_forget, "accept that a missing card is gone"),
    ("gpu-process ignore", "gpus.ignore", _add_process, "treat a GPU as if this process were not on it"),
    ("gpu-process unignore", "gpus.unignore", _add_process, "count the process again"),
    ("gpu-process list", "gpus.list_ignored", None, "list the ignored processes"),
    ("set-limit", "concurrency.set_limit", _add_group_limit, "set how many jobs of a group run at once"),
    ("drain", "concurrency.drain", _add_drain, "let running jobs end, and start no others"),
    ("resume", "concurrency.resume", None, "start jobs again after drain"),
    ("reserve create", "reservations.create", _add_new_reservation, "make a reservation"),
    ("reserve list", "reservations.list_all", _add_reservation_filters, "list reservations, or chart them"),
    ("reserve get", "reservations.get", _add_reservation_to_show, "print one reservation"),
    ("reserve cancel", "reservations.cancel", _add_id, "cancel a reservation"),
    ("quota list", "quotas.list_all", None, "list limits and their use"),
    ("quota set", "quotas.set_limits", _add_quota, "set limits for a user or project; its other limits stay"),
    ("quota remove", "quotas.remove", _add_quota_subject, "go back to the config file's limits"),
    ("cluster test", "clusters.test", _add_cluster_test, "run one small job there, and report each step"),
    ("cluster resume", "clusters.resume", _add_cluster, "log in again after a refusal, and let your jobs go on"),
    ("notify test", "notify.test", _add_notify_test, "send a test message to each endpoint, and report"),
    ("token create", "tokens.create", _add_new_token, "print a new token"),
    ("token list", "tokens.list_all", None, "list your tokens, or as an administrator everyone's"),
    ("token revoke", "tokens.revoke", _add_id, "revoke a token, so that it no longer works"),
    ("backup", "maintenance.backup", _add_backup, "copy the database while the daemon runs"),
    ("prune", "maintenance.prune", _add_prune, "remove old jobs with their logs and snapshots"),
)


def _parser() -> Parser:
    parser = Parser("gctl", description="Control the scheduler. Every change takes effect at once.")
    parser.add_common()
    choosers = {"": parser.add_subparsers(metavar="COMMAND", prog="gctl", required=True)}

    def add_command(family: str, name: str, summary: str) -> Parser:
        command: Parser = choosers[family].add_parser(name, help=summary, description=summary)
        command.add_common()
        return command

    for words, function, add_options, summary in _COMMANDS:
        family, _, name = words.rpartition(" ")
        if family not in choosers:
            head = add_command("", family, _FAMILIES[family])
            choosers[family] = head.add_subparsers(metavar="COMMAND", prog=head.prog, required=True)
        command = add_command(family, name, summary)
        command.set_defaults(function=function)
        if add_options:
            add_options(command)
    return parser


def _for_argparse(words: Sequence[str]) -> list[str]:
    """`reserve help` asks for help, and the `-24h` of `--range -24h` is no option."""
    if len(words) > 1 and words[0] in _FAMILIES and words[1] == "help":
        return ["help", words[0], *words[2:]]
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--range"] and not word.startswith("--"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def main(words: Sequence[str] | None = None) -> int:
    parser = _parser()

    def body(words: list[str]) -> int:
        options = parser.parse_args(words)
        module, _, function = options.function.partition(".")
        getattr(import_module(f"{__name__}.{module}"), function)(program.client_for(options), options)
        return 0

    return program.run(parser, _for_argparse(sys.argv[1:] if words is None else words), body)
