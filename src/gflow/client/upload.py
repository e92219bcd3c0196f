"""`--snapshot` through SSH: brings the server's mirror of a working tree up to date. `mirror.py` is the other end."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from gflow.client.mirror import END
from gflow.client.snapshot import MOST_NAMED, TreeCopy, explaining_failures, links_out_of, survey
from gflow.client.ssh import Exchange, Ssh
from gflow.config.paths import StateDir
from gflow.model.text.encoding import printable
from gflow.model.text.units import plural


class Uploaded(NamedTuple):
    copy: TreeCopy
    """Its `root` is on the server, and its `source` here."""
    mirror: str
    variables: dict[str, str]
    """What the job needs so that Python imports the frozen code."""
    summary: str


def upload(ssh: Ssh, directory: str, variables: Mapping[str, str]) -> Uploaded:
    """Has the server freeze the working tree around `directory`. `variables` are those named for the job."""
    with explaining_failures(directory):
        directory = os.path.realpath(directory, strict=True)
        source, commit, dirty, plan = tree = survey(directory, os.path.realpath(StateDir().snapshots))
        warnings = links_out_of(tree, f"the job finds only what {ssh.destination} has at those paths")
        start, files = len(source.rstrip("/")) + 1, {}
        for path in plan.sizes:
            with suppress(FileNotFoundError):
                status = os.stat(path)
                files[path[start:]] = [status.st_size, status.st_mtime_ns, stat.S_IMODE(status.st_mode)]
        with ssh.exchange("snapshot") as exchange:
            exchange.send(
                key=hashlib.sha256(os.fsencode(f"{_machine_id()}:{source}")).hexdigest()[:12],
                name=os.path.basename(source) or "root",
                directory=directory[start:],
                commit=commit,
                dirty=dirty,
                directories=[path[start:] for path in plan.directories],
                links={path[start:]: os.readlink(path) for path in plan.symlinks},
                files=files,
            )
            wanted = exchange.receive()
            mirror, lacking = wanted["mirror"], [name for name in wanted["lacks"] if name in files]
            if entries := variables.get("PYTHONPATH"):
                in_mirror = TreeCopy(mirror, source, commit, dirty).locate
                variables = {**variables, "PYTHONPATH": ":".join(map(in_mirror, entries.split(":")))}
            exchange.send(variables=variables)
            _send_files(exchange, source, lacking)
            made = exchange.receive()
    size = sum(files[name][0] for name in lacking)
    amount = f"{size / 2**20:,.1f} MiB" if size >= 2**20 else plural(size, "byte")
    summary = f"Uploaded {len(lacking):,} of {plural(len(files), 'file')} ({amount}) to {ssh.destination}:{mirror}"
    absent = sorted(name for path in plan.linked if (name := path[start:]).split("/")[0] not in made["linked"])
    if absent and len(lacking) == len(files):
        summary += f"; git ignores {', '.join(absent[:MOST_NAMED])}{', ...' * (len(absent) > MOST_NAMED)}"
        summary += ", so put there what the job needs of that"
    return Uploaded(
        TreeCopy(made["root"], source, commit, dirty, warnings), mirror, made["variables"], printable(summary)
    )


def _machine_id() -> str:
    """A laptop's host name may change with its network."""
    root = StateDir().root
    os.makedirs(root, 0o700, exist_ok=True)
    with suppress(FileExistsError):  # a link is made whole or not at all
        os.symlink(os.urandom(8).hex(), os.path.join(root, "upload-id"))
    return os.readlink(os.path.join(root, "upload-id"))


def _send_files(exchange: Exchange, source: str, names: list[str]) -> None:
    with tarfile.open(fileobj=exchange.outgoing, mode="w|") as archive:
        for name in names:
            with suppress(FileNotFoundError), open(os.path.join(source, name), "rb") as file:
                member = tarfile.TarInfo(name)
                member.size = os.fstat(file.fileno()).st_size
                archive.addfile(member, file)
        archive.addfile(tarfile.TarInfo(END))
    exchange.outgoing.flush()
