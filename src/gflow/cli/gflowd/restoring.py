"""gflowd restore. The work is the daemon's code, so it runs in a process of its own."""

import os
import sys
from argparse import Namespace

from gflow.cli.parser import Parser
from gflow.interpreter import module_command


def add_options(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file that gctl backup wrote")


def run(options: Namespace) -> int:
    os.execv(sys.executable, module_command("gflow.daemon.maintenance.restore", options.file))
