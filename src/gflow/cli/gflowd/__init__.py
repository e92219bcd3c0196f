"""gflowd: the daemon, its life cycle and its set-up."""

from __future__ import annotations

from argparse import SUPPRESS
from collections.abc import Sequence

from gflow.cli import program
from gflow.cli.gflowd import importing, life_cycle
from gflow.cli.gflowd.overrides import CONFIG_FLAGS, add_overrides
from gflow.cli.parser import Parser


def _parser() -> Parser:
    parser = Parser("gflowd", description="The queue's daemon. With no command, it runs in the foreground.")
    parser.add_common(verbosity=True, config_flags=CONFIG_FLAGS)
    add_overrides(parser, "-internal")
    parser.add_argument("--direct-internal", "--cleanup", action="store_true", help=SUPPRESS)
    parser.set_defaults(action=life_cycle.foreground)
    commands = parser.add_subparsers(metavar="COMMAND", prog="gflowd")
    for name, aliases, action, add_options, summary in (
        ("start", ["up"], life_cycle.start, add_overrides, "start it in the background"),
        ("stop", ["down"], life_cycle.stop, None, "stop it; running jobs go on"),
        ("restart", [], life_cycle.restart, add_overrides, "stop it and start it again; running jobs go on"),
        ("reload", [], life_cycle.reload, add_overrides, "have it read its configuration again"),
        ("status", [], life_cycle.status, None, "say whether it answers"),
        ("import", [], importing.run, importing.add_options, "take over the saved state of gflow"),
    ):
        command = commands.add_parser(name, aliases=aliases, help=summary, description=summary)
        command.add_common(verbosity=True, config_flags=CONFIG_FLAGS)
        command.set_defaults(action=action)
        if add_options:
            add_options(command)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    parser = _parser()

    def body(words: list[str]) -> int:
        options = parser.parse_args(words)
        return int(options.action(options))

    return program.run(parser, words, body)
