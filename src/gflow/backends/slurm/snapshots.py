"""Copying a snapshot to a cluster. It appears there whole or not at all, and once for all the jobs that share it."""

import uuid

from gflow.backends.slurm import shell
from gflow.backends.slurm.line import Line, one_line
from gflow.backends.slurm.places import Places
from gflow.model.job import Snapshot
from gflow.model.text import from_bytes


async def copy(snapshot: Snapshot, line: Line, places: Places) -> str | None:
    """Returns why it cannot be copied."""
    destination = places.copy_of(snapshot)
    if (await line.run(shell.call("has_snapshot", destination), needs_slurm=False)).facts["snapshot"]:
        return None
    unpacked = f"{destination}.{uuid.uuid4().hex[:8]}.part"
    async with line.child(["tar", "-cf", "-", "-C", from_bytes(snapshot.path), "."]) as tar:
        calls = f"make_private {shell.quote(places.snapshots)}\n" + shell.call("unpack", unpacked)
        facts = (await line.run(calls, tar.reader, needs_slurm=False)).facts
        # 1 says that a file changed meanwhile, which a task that runs here may have done.
        failure = tar.complaint() or "tar failed" if await tar.status() not in (0, 1) else None
    failure = failure or facts["state"].get("failed") or facts["snapshot"].get("failed")
    paths = (path for pair in places.mapping(snapshot) for path in pair)
    calls = "" if failure else shell.call("place_snapshot", unpacked, destination, *paths)
    facts = (await line.run(calls + shell.call("rm", "-rf", "--", unpacked), needs_slurm=False)).facts
    failure = failure or facts["snapshot"].get("failed")
    return failure and one_line(f"its snapshot cannot be copied to the cluster: {failure}")
