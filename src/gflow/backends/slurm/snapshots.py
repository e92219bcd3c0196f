"""Copying a snapshot to a cluster. It appears there whole or not at all, and once for all the jobs that share it."""

import uuid

from gflow.backends.slurm import shell
from gflow.backends.slurm.cluster_paths import ClusterPaths
from gflow.backends.slurm.cluster_shell import ClusterShell, one_line
from gflow.model.job import Snapshot
from gflow.model.text.encoding import from_bytes


async def copy(snapshot: Snapshot, login_shell: ClusterShell, paths: ClusterPaths) -> str | None:
    """Returns why it cannot be copied."""
    destination = paths.copy_of(snapshot)
    if (await login_shell.run(shell.call("has_snapshot", destination), needs_slurm=False)).facts["snapshot"]:
        return None
    unpacked = f"{destination}.{uuid.uuid4().hex[:8]}.part"
    async with login_shell.child(["tar", "-cf", "-", "-C", from_bytes(snapshot.path), "."]) as tar:
        calls = f"make_private {shell.quote(paths.snapshots)}\n" + shell.call("unpack", unpacked)
        facts = (await login_shell.run(calls, tar.reader, needs_slurm=False)).facts
        # 1 says that a file changed meanwhile, which a task that runs here may have done.
        failure = tar.complaint() or "tar failed" if await tar.status() not in (0, 1) else None
    failure = failure or facts["state"].get("failed") or facts["snapshot"].get("failed")
    mapped = (path for pair in paths.mapping(snapshot) for path in pair)
    calls = "" if failure else shell.call("place_snapshot", unpacked, destination, *mapped)
    facts = (await login_shell.run(calls + shell.call("rm", "-rf", "--", unpacked), needs_slurm=False)).facts
    failure = failure or facts["snapshot"].get("failed")
    return failure and one_line(f"its snapshot cannot be copied to the cluster: {failure}")
