"""The text of systemd units.

`Type=notify` makes a start that fails count as failed. A system unit starts after the network, remote mounts, account
look-ups and NVIDIA's services, since waiting jobs need them at once. `KillMode=process` and the OOM settings keep a
restart, or one job's lack of memory, from ending the others.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence

from gflow.config import paths
from gflow.config.units import MARK, NEEDED_BY_JOBS, VERSION
from gflow.interpreter import module_command
from gflow.model.text.encoding import to_bytes

NAME = paths.UNIT_NAME

_SERVICE = """\
Restart=on-failure
RestartSec=2
# A start may have to import or migrate a long history.
TimeoutStartSec=15min
# Jobs that get no scope of their own live in this unit, and must outlast the daemon and each other.
KillMode=process
OOMPolicy=continue
TasksMax=infinity
# A job gets its submitter's soft limits, up to these hard ones.
LimitNOFILE=65536:1048576
LimitMEMLOCK=infinity
"""


def render(
    arguments: Sequence[str],
    config: str | None,
    variables: Mapping[str, str],
    state: str | None,
    account: str | None,
    port: int | None,
) -> str:
    """A system unit if it has an account to run as."""
    shared = [f"--config={config}"] if config else []
    lines = [
        MARK + json.dumps({"state": state, "config": config, "port": port, "version": VERSION}),
        f"# gflowd service install replaces this file. Keep your own changes in {NAME}.d/.",
        "[Unit]",
        "Description=gflowd, the GPU job queue",
        *([f"After={' '.join(NEEDED_BY_JOBS)}"] if account else []),
        "",
        "[Service]",
        "Type=notify",
        *([f"User={account.replace('%', '%%')}", "OOMScoreAdjust=-900"] if account else []),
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
