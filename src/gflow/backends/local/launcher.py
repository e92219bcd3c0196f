"""A small process that forks one shepherd for each listening socket that the daemon hands it.

Forking this process takes about a millisecond, and leaves each shepherd with little memory of its own. Everything that
a shepherd will need is imported here, so an upgrade on disk cannot change the code under a running job.
"""

import gc
import os
import signal
import socket
import sys
import traceback

from gflow.backends.local import shepherd
from gflow.backends.local.protocol import encode
from gflow.machine import cgroups, open_files


def _ignore(number: int, frame: object) -> None:
    """A shepherd lives exactly as long as its job, whatever is sent to every Python process."""


def _cgroup_parents(in_scope: bool) -> cgroups.Parents:
    own = cgroups.own_groups()
    try:
        return cgroups.Parents({"": cgroups.take_over_scope()} if in_scope else own)
    except (OSError, KeyError) as error:
        print(f"gflow launcher: cannot use its scope: {error}", file=sys.stderr)
        return cgroups.Parents(own)


def main() -> None:
    daemon = socket.socket(fileno=int(sys.argv[-1]))
    if sys.argv[-3].isdigit():  # a daemon from before an upgrade sends none
        open_files.set_limit(int(sys.argv[-3]))
    parents = _cgroup_parents(in_scope=sys.argv[-2] == "scope")
    try:
        daemon.sendall(encode({controller: version for controller, (version, _) in parents.of.items()}))
        _serve(daemon, parents)
    except ConnectionError:  # the daemon died before it had read the greeting, so it has handed nothing over
        pass


def _serve(daemon: socket.socket, parents: cgroups.Parents) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _ignore)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the shepherds
    gc.freeze()
    while True:
        data, descriptors, _, _ = socket.recv_fds(daemon, 1, 1)
        if not data:
            return
        for descriptor in descriptors:
            try:
                if os.fork() == 0:
                    daemon.close()
                    _become_shepherd(descriptor, parents)
            except OSError as error:
                print(f"gflow launcher: cannot fork: {error}", file=sys.stderr)
            os.close(descriptor)


def _become_shepherd(listener: int, parents: cgroups.Parents) -> None:
    try:
        os.set_inheritable(listener, False)
        shepherd.main(socket.socket(fileno=listener), parents)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
