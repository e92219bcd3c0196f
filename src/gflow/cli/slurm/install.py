"""gflow slurm install: write the look-alikes into a directory."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence

from gflow.cli import program
from gflow.cli.parser import Parser
from gflow.model.errors import Conflict
from gflow.model.slurm_names import LOOK_ALIKE_MARK, MARK_WITHIN_BYTES, REAL_SLURM_VARIABLE
from gflow.model.text.encoding import printable

COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scancel", "sinfo", "scontrol", "sacctmgr", "sshare")
_LONGEST_SHEBANG = 127


def _text_of(name: str) -> bytes:
    # -P keeps the directory off the import path, so that a user's file there cannot stand in for one of ours.
    shebang, mark = f"#!{sys.executable} -P", f"# {LOOK_ALIKE_MARK}"
    if len(os.fsencode(shebang)) <= _LONGEST_SHEBANG and len(shebang.split()) == 2:
        head = f"{shebang}\n{mark}"
    else:  # Python reads a comment after the form feed, and the shell a command that is not found
        head = f'#!/bin/sh\n{mark}\n\f# 2>/dev/null; exec {shlex.quote(sys.executable)} -P "$0" "$@"'
    return os.fsencode(f"""{head}
import os
import sys

if "{REAL_SLURM_VARIABLE}" in os.environ:
    sys.exit("{name}: error: this is gflow's look-alike, and {REAL_SLURM_VARIABLE} asks for the real one")

from gflow.cli.slurm.command import run

sys.exit(run("{name}"))
""")


def _is_look_alike(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return LOOK_ALIKE_MARK.encode() in file.read(MARK_WITHIN_BYTES)
    except OSError:
        return False


def _write(path: str, text: bytes) -> None:
    """By renaming, so that a tool which is polling never runs half a file."""
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o777)) as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def _install(directory: str) -> None:
    paths = {name: os.path.join(directory, name) for name in COMMANDS}
    for path in paths.values():
        if os.path.lexists(path) and not _is_look_alike(path):
            raise Conflict(f"{path} exists and is no look-alike, so nothing was written; choose another directory")
    os.makedirs(directory, exist_ok=True)
    for name, path in paths.items():
        _write(path, _text_of(name))
    print(f"Wrote {', '.join(COMMANDS)} to {printable(directory)}")
    found = list(filter(None, (shutil.which("sbatch", path=each) for each in os.get_exec_path())))
    if not (found and os.path.samefile(found[0], paths["sbatch"])):
        print(f'To use them: export PATH={printable(shlex.quote(directory))}:"$PATH"')
    if real := next((path for path in found if not _is_look_alike(path)), None):
        program.warn([f"{real} is a real Slurm's; tools get the look-alikes wherever those come first on PATH"])


def main(words: Sequence[str] | None = None) -> int:
    parser = Parser("gflow slurm", description="Let tools that were written for Slurm use this queue.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    install = commands.add_parser("install", help=f"write {', '.join(COMMANDS)}")
    install.add_argument("directory", metavar="DIR", help="a directory for you to put on PATH")

    def body(words: list[str]) -> int:
        directory = parser.parse_args(words).directory
        if not directory:
            parser.error("give a directory")
        _install(os.path.abspath(directory))
        return 0

    return program.run(parser, words, body)
