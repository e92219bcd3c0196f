"""Runs SLOTS COUNT COMMAND... through HyperQueue. That listens on every address, so it gets its own network."""

import fcntl
import socket
import struct
import sys

from hyperqueue import Job, LocalCluster  # type: ignore[import-not-found]
from hyperqueue.cluster import WorkerConfig  # type: ignore[import-not-found]

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1

if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        sys.exit("Run this under unshare --net --uts")
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    socket.sethostname("localhost")
    slots, count, *command = sys.argv[1:]
    with LocalCluster() as cluster:
        client, job = cluster.client(), Job()
        for _ in range(int(count)):
            job.program(command, stderr=None)  # one log for each, as the other queues have
        submitted = client.submit(job)
        cluster.start_worker(WorkerConfig(cores=int(slots)))
        client.wait_for_jobs([submitted])
