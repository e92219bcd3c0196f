"""Control groups, v1 or v2, and only beneath this process's own. Standard library only."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from gflow.machine.isolation import device_filter

_CONTROLLERS = ("memory", "cpuset", "devices", "pids")
_V2 = ""
_NEAR_THE_LIMIT = 0.95


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path)) as file:
            return file.read()
    except OSError:
        return ""


def _write(directory: str, name: str, value: object) -> None:
    with open(os.path.join(directory, name), "w") as file:
        file.write(str(value))


def own_groups() -> dict[str, str]:
    """This process's directory for each v1 controller, and for v2 under the empty name."""
    paths = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    found: dict[str, str] = {}
    for line in _read("/proc/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        root, point, kind, options = mount[3].rstrip("/"), mount[4], source[0], source[-1].split(",")
        for name in [_V2] if kind == "cgroup2" else options if kind == "cgroup" else ():
            if f"{paths.get(name)}/".startswith(f"{root}/"):
                found.setdefault(name, os.path.normpath(point + paths[name][len(root) :]))
    return found


def take_over_scope() -> dict[str, str]:
    """As `own_groups`, for a process that systemd has just put into a delegated scope.

    Under v2 a group with processes cannot limit its children's memory, so this process steps down into a leaf.
    """
    own = own_groups()
    if "memory" not in own:
        leaf = os.path.join(own[_V2], "supervisors")
        os.mkdir(leaf)
        _write(leaf, "cgroup.procs", 0)
        for controller in set(_read(own[_V2], "cgroup.controllers").split()).intersection(_CONTROLLERS):
            _write(own[_V2], "cgroup.subtree_control", f"+{controller}")
    return own


class MemoryKill(NamedTuple):
    at_own_limit: bool
    """Otherwise the machine, or a group above this one, had run out."""
    peak_mb: int
    """0 if the kernel does not say."""


class Parents:
    """Beneath which group each kind of limit can be set, and under which version."""

    def __init__(self, own: dict[str, str]) -> None:
        self.of: dict[str, tuple[int, str]] = {}
        for controller in _CONTROLLERS:
            version, parent = (1, own[controller]) if controller in own else (2, own.get(_V2))
            if parent is not None and self._works(controller, version, parent):
                self.of[controller] = version, parent

    @staticmethod
    def _works(controller: str, version: int, parent: str) -> bool:
        if controller == "devices":
            if os.geteuid() != 0:
                return False
        elif version == 2 and controller not in _read(parent, "cgroup.subtree_control").split():
            return False
        trial = os.path.join(parent, f"gflow-trial-{os.getpid()}")
        try:
            os.mkdir(trial)
            if controller == "devices":
                _bar(version, trial, [os.makedev(195, 0)])
        except OSError:
            return False
        finally:
            remove([trial])
        return True


def _bar(version: int, directory: str, devices: Collection[int]) -> None:
    if version == 2:
        device_filter.bar(directory, devices)
    for device in devices if version == 1 else ():
        _write(directory, "devices.deny", f"c {os.major(device)}:{os.minor(device)} rwm")


class Group:
    """One run's groups. Each limit says whether it could be set."""

    def __init__(self, parents: Parents, name: str) -> None:
        self._parents, self._name = parents, name
        self.directories: dict[str, int] = {}
        """Those that the run must join, with their versions."""
        self._memory: tuple[int, str] | None = None

    def limit_memory(self, megabytes: int) -> bool:
        with suppress(OSError, KeyError):
            version, directory = self._make("memory")
            _write(directory, "memory.limit_in_bytes" if version == 1 else "memory.max", megabytes << 20)
            others = {"memory.memsw.limit_in_bytes": megabytes << 20, "memory.swappiness": 0}
            for name, value in (others if version == 1 else {"memory.swap.max": 0, "memory.oom.group": 1}).items():
                with suppress(OSError):  # swap is not always accounted
                    _write(directory, name, value)
            self._memory = version, directory
        return self._memory is not None

    def count_memory_kills(self) -> None:
        """For a run with no limit. Under v2 a group of its own shows when the kernel kills one of its processes."""
        with suppress(OSError, KeyError):
            if self._parents.of["memory"][0] == 2:
                self._memory = self._make("memory")

    def pin(self, cores: Iterable[int]) -> bool:
        try:
            version, directory = self._make("cpuset")
            if version == 1:
                _write(directory, "cpuset.mems", _read(os.path.dirname(directory), "cpuset.mems"))
            _write(directory, "cpuset.cpus", ",".join(map(str, cores)))
        except KeyError:
            return False
        except OSError:
            self._drop_if_v1("cpuset")  # nothing can join one that has no cores
            return False
        return True

    def limit_processes(self, most: int) -> None:
        with suppress(OSError, KeyError):
            _write(self._make("pids")[1], "pids.max", most)

    def hide(self, devices: Collection[int]) -> bool:
        try:
            _bar(*self._make("devices"), devices)
        except KeyError:
            return False
        except OSError:
            self._drop_if_v1("devices")  # with some hidden, the rest could not be numbered
            return False
        return True

    def join(self) -> None:
        """For a process of one thread. Under v1, moving just the thread spares a wait of up to 20 ms."""
        for directory, version in self.directories.items():
            _write(directory, "tasks" if version == 1 else "cgroup.procs", 0)

    def memory_alarm(self) -> int | None:
        """Becomes readable when the limit is met. v2 needs none, since its kernel ends the whole group."""
        if self._memory is None or self._memory[0] != 1:
            return None
        alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        with suppress(OSError), open(os.path.join(self._memory[1], "memory.oom_control")) as control:
            _write(self._memory[1], "cgroup.event_control", f"{alarm} {control.fileno()}")
        return alarm

    def memory_kill(self) -> MemoryKill | None:
        """None unless the kernel has killed one of the group's processes for lack of memory."""
        if self._memory is None:
            return None
        version, directory = self._memory
        words = _read(directory, "memory.oom_control" if version == 1 else "memory.events").split()
        events = dict(zip(words[::2], words[1::2], strict=False))
        if events.get("oom_kill", "0") == "0":
            return None
        peak = int(_read(directory, "memory.max_usage_in_bytes" if version == 1 else "memory.peak") or 0)
        if version == 1:  # which does not count the times that the limit itself was the cause
            at_own_limit = peak >= _NEAR_THE_LIMIT * int(_read(directory, "memory.limit_in_bytes") or 0)
        else:
            at_own_limit = events.get("oom", "0") != "0"
        return MemoryKill(at_own_limit, round(peak / 2**20))

    def _make(self, controller: str) -> tuple[int, str]:
        version, parent = self._parents.of[controller]
        directory = os.path.join(parent, self._name)
        if directory not in self.directories:
            os.mkdir(directory)
            os.chmod(directory, 0o755)  # programs read their own limits
            self.directories[directory] = version
        return version, directory

    def _drop_if_v1(self, controller: str) -> None:
        directory = os.path.join(self._parents.of[controller][1], self._name)
        if self.directories.get(directory) == 1:
            del self.directories[directory]
            remove([directory])


def members(directories: Iterable[str]) -> set[int]:
    return {int(pid) for directory in directories for pid in _read(directory, "cgroup.procs").split()}


def remove(directories: Iterable[str]) -> None:
    for directory in directories:
        for inner, _, _ in os.walk(directory, topdown=False):
            with suppress(OSError):
                os.rmdir(inner)
