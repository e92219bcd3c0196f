"""Submitting a job that runs in a snapshot of the working tree."""

from __future__ import annotations

import os
import sys

from gflow.cli.gbatch.snapshot import discard, take_snapshot
from gflow.cli.submitting import submit
from gflow.client.client import ApiClient
from gflow.client.job_values import working_directory
from gflow.client.transport import ConnectionLost
from gflow.config.paths import StateDir
from gflow.model.errors import GflowError
from gflow.model.text.encoding import printable, to_wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json


def submit_frozen(client: ApiClient, job: Json, tasks: list[Json] | None, script: str | None) -> Json:
    state, directory = StateDir(), working_directory()
    state.create()
    snapshot = take_snapshot(directory, state.snapshots)
    where = {"path": to_wire(snapshot.root), "source": to_wire(snapshot.source)}
    job = job | {
        "run_dir": to_wire(snapshot.locate(directory)),
        "script": script and to_wire(snapshot.locate(script)),
        "snapshot": where | {"commit": snapshot.commit, "dirty": snapshot.dirty},
    }
    environment = dict(os.environb)
    if entries := os.environ.get("PYTHONPATH"):  # or imports would reach the live code
        moved = (snapshot.locate(entry) if os.path.isabs(entry) else entry for entry in entries.split(":"))
        environment[b"PYTHONPATH"] = os.fsencode(":".join(moved))
    try:
        reply = submit(client, job, tasks, environment)
    except GflowError as error:
        if not isinstance(error, ConnectionLost):  # after which the job may exist
            discard(snapshot)
        raise
    print(
        f"Snapshot: runs in {printable(snapshot.locate(directory))}\n"
        "  New files stay there, except in directories that exist now and that git ignores.",
        file=sys.stderr,
    )
    return reply
