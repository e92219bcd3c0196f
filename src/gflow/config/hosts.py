"""A queue belongs to one host, although its directory may be in a home that several share.

A daemon on another host would take the running jobs for lost, and start their retries beside them. Locks cannot prevent
that, since jobs run on while no daemon does. So the state directory has a file that names its host.
"""

import os

HOST_FILE = "host"
LOCK_FILE = "gflowd.lock"


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read(4096))
    except OSError:
        return ""


def _short(name: str) -> str:
    return name.partition(".")[0].lower()


def own_name() -> str:
    return _short(os.uname().nodename)


def _machine_id() -> str:
    return _read("/etc/machine-id").strip()


def other_host(directory: str, by_name: bool = True) -> str | None:
    """The name of the host that the directory belongs to, if that is not this one.

    Machines that were cloned share an id, and containers have none but get a new name at each start. So the ids must
    be equal, and the names too where there is an id.
    """
    own_id = _machine_id()
    name, newline, machine_id = _read(os.path.join(directory, HOST_FILE)).partition("\n")
    if not newline:  # an earlier release left only its lock
        name, machine_id = _short(_read(os.path.join(directory, LOCK_FILE)).partition('"host": "')[2]), own_id
        name = name.partition('"')[0] or own_name()
    is_here = machine_id.strip() == own_id and (name == own_name() or not (own_id and by_name))
    return None if is_here else name


def tie(directory: str, replace: bool = False) -> None:
    """Makes the directory this host's, unless it has a host already."""
    path = os.path.join(directory, HOST_FILE)
    if os.path.exists(path) and not replace:
        return
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "xb") as file:
            file.write(os.fsencode(f"{own_name()}\n{_machine_id()}\n"))
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)  # of two hosts that link at once, only one succeeds
    finally:
        if os.path.exists(draft):
            os.unlink(draft)
