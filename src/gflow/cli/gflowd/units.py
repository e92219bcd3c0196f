"""The text of systemd units, and what an installed one is."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence

from gflow.config import paths
from gflow.interpreter import module_command
from gflow.model.text import to_bytes

NAME = paths.UNIT_NAME

_MARK = "# Written by pygflow for "
_SERVICE = """\
Restart=on-failure
RestartSec=2
# Jobs live in this unit, and must outlast the daemon and each other.
KillMode=process
OOMPolicy=continue
# They inherit these limits.
TasksMax=infinity
LimitNOFILE=65536
"""


class Installed:
    """The file at a unit's path."""

    def __init__(self, system: bool = False) -> None:
        self.path = paths.unit_file(system)
        self.exists = os.path.lexists(self.path)
        try:
            with open(self.path, errors="replace") as file:
                text = file.read()
        except OSError:
            text = ""
        self.is_ours = text.startswith(_MARK)
        self.is_stock = not self.is_ours and "Description=GFlow daemon" in text and "ExecStart=" in text
        try:
            served = dict(json.loads(text.partition("\n")[0].removeprefix(_MARK))) if self.is_ours else {}
        except (ValueError, TypeError):
            served = {}
        self.state: str | None = served.get("state")
        self.config: str | None = served.get("config")


def render(
    arguments: Sequence[str], config: str | None, variables: Mapping[str, str], state: str | None, account: str | None
) -> str:
    """A system unit if it has an account to run as."""
    shared = [f"--config={config}"] if config else []
    lines = [
        _MARK + json.dumps({"state": state, "config": config}),
        f"# gflowd service install replaces this file. Keep your own changes in {NAME}.d/.",
        "[Unit]",
        "Description=gflowd, the GPU job queue",
        *(["After=network.target remote-fs.target nss-user-lookup.target"] if account else []),
        "",
        "[Service]",
        "Type=exec",
        *([f"User={account.replace('%', '%%')}"] if account else []),
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in sorted(variables.items())),
        f"ExecStart={_command([*shared, *arguments])}",
        f"ExecReload={_command(['reload', *shared])}",
        _SERVICE,
        "[Install]",
        f"WantedBy={'multi-user' if account else 'default'}.target",
    ]
    return "\n".join(lines) + "\n"


def _command(arguments: Sequence[str]) -> str:
    # systemd takes these characters in an argument, but not in the program's own name.
    is_odd = any(character in "\"'\\$" or not character.isprintable() for character in sys.executable)
    words = [*["/usr/bin/env"] * is_odd, *module_command("gflow.cli.gflowd", *arguments)]
    return " ".join(_quoted(word.replace("$", "$$")) for word in words)


def _quoted(word: str) -> str:
    if word.isascii() and all(character.isalnum() or character in "/._-=:," for character in word):
        return word
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in to_bytes(word))
    return '"' + "".join(plain).replace("%", "%%") + '"'
