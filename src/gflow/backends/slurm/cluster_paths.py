"""Where one owner's files are on a cluster."""

import os
from typing import NamedTuple

from gflow.backends.slurm.settings import Cluster
from gflow.config.paths import SNAPSHOT_ENVIRONMENTS
from gflow.model.job import Snapshot
from gflow.model.text.encoding import from_bytes


class Login(NamedTuple):
    name: str
    home: str

    def expand(self, path: str) -> str:
        path = path.replace("%u", self.name)
        return (self.home + path[1:] if path[0] == "~" else path).rstrip("/")


class ClusterPaths:
    def __init__(self, cluster: Cluster, here: Login, there: Login, instance: str) -> None:
        state = there.expand(cluster.state_dir)
        self.runs, self.snapshots, self._instance = f"{state}/runs", f"{state}/snapshots", instance
        self._mapping = {here.expand(ours): there.expand(theirs) for ours, theirs in cluster.paths.items()}

    def copy_of(self, snapshot: Snapshot) -> str:
        return f"{self.snapshots}/{os.path.basename(from_bytes(snapshot.path).rstrip('/'))}-{self._instance[:8]}"

    def mapping(self, snapshot: Snapshot | None) -> list[tuple[str, str]]:
        """Our paths and theirs, the longest first."""
        frozen = {}
        if snapshot is not None:
            root = from_bytes(snapshot.path).rstrip("/")
            frozen[root] = self.copy_of(snapshot)
            frozen[f"{root}/{SNAPSHOT_ENVIRONMENTS}"] = self.there(from_bytes(snapshot.source))  # the cluster's own
        return sorted((self._mapping | frozen).items(), key=lambda pair: -len(pair[0]))

    def there(self, path: str, snapshot: Snapshot | None = None) -> str:
        for ours, theirs in self.mapping(snapshot) if path.startswith("/") else ():
            if f"{path}/".startswith(f"{ours}/"):
                return theirs + path[len(ours) :] or "/"
        return path
