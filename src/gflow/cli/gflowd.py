"""gflowd: the daemon and its life cycle."""

from __future__ import annotations

import os
import sys
from argparse import SUPPRESS, Namespace
from collections.abc import Sequence

from gflow.cli import daemon_control, program
from gflow.cli.parser import Parser, integer
from gflow.client.transport import ConnectionLost, NoDaemon
from gflow.config import lock
from gflow.config.paths import StateDir
from gflow.model.references import parse_indices
from gflow.model.text import printable
from gflow.model.units import format_span


def _gpu_set(text: str) -> str:
    return text if text == "all" else ",".join(map(str, parse_indices(text)))


def _add_overrides(parser: Parser, *suffixes: str) -> None:
    def add(name: str, **settings: object) -> None:
        parser.add_argument(name, default=SUPPRESS, **settings)  # type: ignore[arg-type]
        for suffix in suffixes:
            hidden = {**settings, "help": SUPPRESS, "dest": name[2:].replace("-", "_")}
            parser.add_argument(name + suffix, default=SUPPRESS, **hidden)  # type: ignore[arg-type]

    add("--gpus", type=_gpu_set, metavar="SET", help="use only these GPUs, such as 0,2 or 0-3, or all")
    add("--gpu-allocation-strategy", choices=("sequential", "random"), help="which free GPUs a job gets")
    add("--gpu-poll-interval-secs", type=integer(1), metavar="N", help="seconds between readings of the GPUs")


def _parser() -> Parser:
    parser = Parser("gflowd", description="The queue's daemon. With no command, it runs in the foreground.")
    parser.add_common(verbosity=True, config_flags=("-c", "--config"))
    _add_overrides(parser, "-internal")
    parser.add_argument("--direct-internal", "--cleanup", action="store_true", help=SUPPRESS)
    parser.set_defaults(action=_foreground)
    commands = parser.add_subparsers(metavar="COMMAND", prog="gflowd")
    for name, aliases, action, summary in (
        ("start", ["up"], _start, "start it in the background"),
        ("stop", ["down"], _stop, "stop it; running jobs go on"),
        ("restart", [], _restart, "stop it and start it again; running jobs go on"),
        ("status", [], _status, "say whether it answers"),
    ):
        command = commands.add_parser(name, aliases=aliases, help=summary, description=summary)
        command.add_common(verbosity=True, config_flags=("-c", "--config"))
        command.set_defaults(action=action)
        if action in (_start, _restart):
            _add_overrides(command)
    return parser


def _daemon_arguments(options: Namespace) -> list[str]:
    given = vars(options)
    names = [name for name in ("config", "gpus", "gpu_allocation_strategy", "gpu_poll_interval_secs") if name in given]
    verbosity = given.get("verbose", 0) - given.get("quiet", 0)
    return [*(f"--{name.replace('_', '-')}={given[name]}" for name in names), f"--verbosity={verbosity}"]


def _foreground(options: Namespace) -> int:
    os.execv(sys.executable, daemon_control.daemon_command(_daemon_arguments(options)))


def _start(options: Namespace) -> int:
    pid = daemon_control.start(program.client_for(options), _daemon_arguments(options))
    print("gflowd is already running." if pid is None else f"gflowd started (direct mode, PID {pid}).")
    if pid is None and any(name.startswith("gpu") for name in vars(options)):
        program.warn(["its options are unchanged; gflowd restart applies new ones"])
    return 0


def _stop(options: Namespace) -> int:
    daemon_control.stop()
    print("gflowd stopped.")
    return 0


def _restart(options: Namespace) -> int:
    daemon_control.check_configuration(_daemon_arguments(options))
    return _stop(options) or _start(options)


def _status(options: Namespace) -> int:
    client = program.client_for(options)
    try:
        status = client.call("GET", "/status")
    except (NoDaemon, ConnectionLost):
        holder = lock.holder(StateDir())
        print("Status: Not running" if holder is None else "Status: Not Running")
        if holder is not None:
            print(f"PID {holder.pid} on {holder.host} has the state directory, and port {holder.port}.")
        return 1
    fault = status.get("store_fault")
    print("Status: Unhealthy" if fault else "Status: Running")
    lines = {
        "Hosting": f"{client.transport.address}, state in {status.get('state_dir', 'an unknown directory')}",
        "Version": status["version"],
        "PID": status["pid"],
        "Uptime": format_span(status["uptime_secs"]),
        "Executor": status["executor"],
        "GPUs": f"{status['gpu_total']} total, {status['gpu_available']} available",
        "Problem": fault or status.get("gpu_fault"),
        "Draining": status.get("draining") and "no job starts until gctl resume",
    }
    print("".join(f"{name + ':':<11}{printable(str(value))}\n" for name, value in lines.items() if value), end="")
    return 1 if fault else 0


def main(words: Sequence[str] | None = None) -> int:
    parser = _parser()

    def body(words: list[str]) -> int:
        options = parser.parse_args(words)
        return int(options.action(options))

    return program.run(parser, words, body)
