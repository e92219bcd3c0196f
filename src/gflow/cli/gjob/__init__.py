"""gjob: inspect and change jobs. Each subcommand's code is imported only when it runs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from gflow.cli import program
from gflow.cli.job_options import add_change_options
from gflow.cli.parser import Parser, UsageError, integer
from gflow.cli.variables import add_variable_options
from gflow.model.options import parse_begin
from gflow.model.states import parse_states

_IDS = "such as 7, 1-3,5, @ or sweep:12"
_NEED_THE_MACHINE = ("output.attach", "sessions.close")


def _add_changes(parser: Parser) -> None:
    parser.add_argument("--param", action="append", metavar="NAME=VALUE", help="set one parameter and keep the others")
    add_change_options(parser)


def _add_update_options(parser: Parser) -> None:
    parser.add_argument("-c", "--command", metavar="TEXT", help="run this shell command instead")
    parser.add_argument("-s", "--script", metavar="PATH", help="run this script instead")
    _add_changes(parser)


def _add_redo_options(parser: Parser) -> None:
    parser.add_argument("--cascade", action="store_true", help="also redo the jobs that were cancelled because of it")
    parser.add_argument("--failed", action="store_true", help="redo only the jobs that did not succeed")
    parser.add_argument(
        "--continue", dest="continues", action="store_true", help="keep its $GFLOW_JOB_DIR, to go on from a checkpoint"
    )
    parser.add_argument("-c", "--command", metavar="TEXT", help="run this shell command instead")
    parser.add_argument(
        "--current-env", action="store_true", help="use your environment as it is now, not the stored one"
    )
    parser.add_argument("--hold", action="store_true", help="do not start until gjob release")
    parser.add_argument("--dry-run", action="store_true", help="show what would be submitted, and check it")
    _add_changes(parser)
    add_variable_options(parser)


def _add_show_options(parser: Parser) -> None:
    parser.add_argument("-o", "--output", type=str.lower, choices=("text", "json"), default="text")
    parser.add_argument("--env", action="store_true", help="also print the job's environment variables")


def _add_metrics_options(parser: Parser) -> None:
    parser.add_argument("-m", "--metric", metavar="NAME", help="draw only this metric; it is read now if need be")
    parser.add_argument("-o", "--output", type=str.lower, choices=("chart", "csv", "json"), default="chart")


def _add_log_options(parser: Parser) -> None:
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("-f", "--first", type=integer(1), metavar="N", help="the first N lines")
    one_of("-l", "--last", type=integer(1), metavar="N", help="the last N lines")
    parser.add_argument("-F", "--follow", action="store_true", help="keep printing new output until the job ends")


def _add_close_options(parser: Parser) -> None:
    add = parser.add_argument
    add("-j", "--jobs", metavar="IDS", help=_IDS)
    add("-s", "--state", type=parse_states, metavar="STATES", help="default: the jobs that have ended")
    add("-p", "--pattern", metavar="TEXT", help="only names that contain this")
    add("-a", "--all", action="store_true", help="every gjob-* session but those of running jobs")


def _add_release_options(parser: Parser) -> None:
    parser.add_argument(
        "--at", type=parse_begin, metavar="TIME", help="start no earlier than this: now+2h, 18:00 or 2030-01-31"
    )


def _add_sweep_options(parser: Parser) -> None:
    parser.add_argument("-o", "--output", type=str.lower, choices=("table", "csv", "json"), default="table")
    add = parser.add_argument
    add("-m", "--metric", metavar="NAME", help="rank by this metric, such as score:max; it is read now if need be")
    add("--by", choices=("last", "best"), help="rank by each run's last value, or by its best")
    add("--sort", metavar="NAME", help="by a metric, the best first, such as loss or acc:max; or by a parameter")
    add("--best", action="store_true", help="print only the id of the best run; fails if that cannot be told yet")
    add("--so-far", action="store_true", help="with --best: name the leader although some runs are unfinished")


def _add_exec_options(parser: Parser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="default: your shell")


def _add_signal_options(parser: Parser) -> None:
    parser.add_argument(
        "signal", metavar="SIGNAL", help="such as USR1; sent to the processes that handle it, or to all"
    )
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--all", dest="audience", action="store_const", const="all", help="send it to every process of the job")
    one_of("--main", dest="audience", action="store_const", const="main", help="send it only to the job's main process")


def _add_open_options(parser: Parser) -> None:
    parser.add_argument(
        "--local-port", type=integer(1, 65535), metavar="PORT", help="the tunnel's port on your machine"
    )


def _add_fetch_options(parser: Parser) -> None:
    parser.add_argument("path", nargs="?", metavar="PATH", help="a path in the job's directory (default: new files)")
    parser.add_argument("--into", metavar="DIRECTORY", help="where to put the files (default: here)")
    parser.add_argument("--force", action="store_true", help="overwrite files that differ")


# Name, aliases, function, number of jobs, options, summary.
_COMMANDS: tuple[tuple[str, list[str], str, int | str, Callable[[Parser], None] | None, str], ...] = (
    ("show", ["s"], "show.show", "+", _add_show_options, "print the details of jobs"),
    ("why", [], "show.why", "+", None, "say why a job waits, or why it ended"),
    ("log", ["l", "logs"], "output.log", "+", _add_log_options, "print a job's output"),
    ("attach", ["a"], "output.attach", 1, None, "go to a job's terminal, or follow its log"),
    ("exec", [], "inside.exec_", 1, _add_exec_options, "run a command, or your shell, inside a running job"),
    ("signal", [], "inside.signal", 1, _add_signal_options, "send a signal to a job's processes"),
    ("open", [], "opening.open_", 1, _add_open_options, "wait until a service is ready, and print its address"),
    ("fetch", [], "fetch.fetch", 1, _add_fetch_options, "copy the files that a job wrote into this directory"),
    ("wait", [], "output.wait", "+", None, "wait until jobs have ended; exit 0 if all succeeded"),
    ("sweep", [], "sweep.sweep", 1, _add_sweep_options, "list a sweep's runs with their results, and name the best"),
    ("metrics", [], "metrics.metrics", "+", _add_metrics_options, "draw the curves of jobs' metrics"),
    ("hold", ["h"], "change.hold", "+", None, "keep queued jobs from starting"),
    ("release", ["r"], "change.release", "+", _add_release_options, "put held jobs back in the queue"),
    ("update", ["u"], "change.update", "+", _add_update_options, "change waiting jobs, or a running job's time limit"),
    ("redo", [], "change.redo", "+", _add_redo_options, "submit ended jobs again"),
    ("close-sessions", ["close"], "sessions.close", 0, _add_close_options, "close jobs' tmux sessions"),
)


def _parser(words: Sequence[str]) -> Parser:
    parser = Parser("gjob", description="Inspect and change jobs.")
    parser.add_common(verbosity=True)
    commands = parser.add_subparsers(metavar="COMMAND", prog="gjob", required=True)
    # Building every subcommand would add a tenth to the start-up time.
    named = [entry for entry in _COMMANDS if words[:1] and words[0] in (entry[0], *entry[1])]
    for name, aliases, function, count, add_options, summary in named or _COMMANDS:
        command = commands.add_parser(name, aliases=aliases, help=summary, description=summary)
        command.add_common(verbosity=True)
        command.set_defaults(function=function)
        if count:
            command.add_argument(
                "ids",
                nargs=count,
                metavar="IDS" if count == "+" else "ID",
                help=_IDS if count == "+" else "a job id, or @ for your newest job",
            )
        if add_options:
            add_options(command)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    parser = _parser(sys.argv[1:] if words is None else words)

    def body(words: list[str]) -> int:
        if words[:1] in (["log"], ["logs"], ["l"]) and len(words) == 3 and "-f" in words:
            job = words[1] if words[2] == "-f" else words[2]
            raise UsageError(f"-f N prints the first N lines; to follow the log, use gjob log -F {job}")
        options = parser.parse_args(words)
        options.ids = ",".join(getattr(options, "ids", ()))
        module, _, function = options.function.partition(".")
        client = program.client_for(options)
        if client.transport.ssh and options.function in _NEED_THE_MACHINE:
            from gflow.cli import remote

            return remote.run_there(client, ["gjob", *remote.without_config(words)])
        return int(getattr(import_module(f"{__name__}.{module}"), function)(client, options))

    return program.run(parser, words, body)
