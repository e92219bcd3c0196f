"""gflowd import and restore. Their work is the daemon's code, so it runs in a process of its own."""

import os
import sys
from argparse import Namespace

from gflow.cli.parser import Parser
from gflow.interpreter import module_command


def add_import_options(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", help="gflow's data directory, or a state file in it")
    parser.add_argument("--dry-run", action="store_true", help="report what is there, and change nothing")


def import_state(options: Namespace) -> int:
    flags = ["--dry-run"] * options.dry_run + ([f"--config={options.config}"] if hasattr(options, "config") else [])
    os.execv(sys.executable, module_command("gflow.daemon.setup.import_command", *flags, "--", options.path))


def add_restore_options(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file that gctl backup wrote")


def restore(options: Namespace) -> int:
    os.execv(sys.executable, module_command("gflow.daemon.maintenance.restore", options.file))
