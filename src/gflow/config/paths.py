"""The files and directories of one account's daemon."""

import os
import sys

from gflow.config import hosts

SYSTEM_CONFIG_DIR = "/etc/gflow"
SYSTEM_CONFIG_FILE = f"{SYSTEM_CONFIG_DIR}/gflow.toml"
SYSTEM_RUNTIME_DIR = "/run/gflow"
SYSTEM_UNIT_DIR = "/etc/systemd/system"
UNIT_NAME = "gflowd.service"
SYSTEM_STATE_DIR = "/var/lib/gflow"
SNAPSHOT_PYTHON = ".gflow-python"
SNAPSHOT_ENVIRONMENTS = f"{SNAPSHOT_PYTHON}/environments"
"""Inside a snapshot: the hook for its imports, and its thin virtual environments."""
_DATABASE = "gflow.db"


def _base(variable: str, on_linux: str) -> str:
    chosen = os.environ.get(variable, "")
    if os.path.isabs(chosen):
        return chosen
    return os.path.expanduser("~/Library/Application Support" if sys.platform == "darwin" else on_linux)


def user_config_file() -> str:
    return os.path.join(_base("XDG_CONFIG_HOME", "~/.config"), "gflow", "gflow.toml")


def cache_dir() -> str:
    return os.path.join(_base("XDG_CACHE_HOME", "~/.cache"), "gflow")


def unit_file(system: bool = False) -> str:
    own = os.path.join(_base("XDG_CONFIG_HOME", "~/.config"), "systemd", "user")
    return os.path.join(SYSTEM_UNIT_DIR if system else own, UNIT_NAME)


def user_state_dir() -> str:
    return os.path.join(_base("XDG_DATA_HOME", "~/.local/share"), "gflow")


def serves_everyone() -> bool:
    """Whether a daemon started by this process runs each job as its submitter."""
    return os.geteuid() == 0 and sys.platform == "linux"


def runtime_dir() -> str:
    """Where root's daemon has the socket that everyone can reach."""
    return os.path.join(_base("XDG_RUNTIME_DIR", os.path.dirname(SYSTEM_RUNTIME_DIR)), "gflow")


def socket_in(directory: str, port: int) -> str:
    """Named for the port, so that a client which is given another port does not end up here."""
    return os.path.join(directory, f"gflowd-{port}.sock")


def first_state_dir() -> str:
    """The state directory, unless it is another host's."""
    own = user_state_dir()
    if not serves_everyone() or os.path.isabs(os.environ.get("XDG_DATA_HOME", "")):
        return own
    has_queue = [os.path.exists(os.path.join(directory, _DATABASE)) for directory in (own, SYSTEM_STATE_DIR)]
    return own if has_queue == [True, False] else SYSTEM_STATE_DIR  # a queue in root's home stays until it is moved


def _default_state_dir() -> str:
    """In a home that hosts share, the first to run a personal daemon has `gflow`, and each other `gflow-on-HOST`."""
    first = first_state_dir()
    if serves_everyone() or not first.startswith(os.path.expanduser("~/")):
        return first
    of_this_host = f"{first}-on-{hosts.own_name()}"
    return of_this_host if os.path.exists(os.path.join(of_this_host, _DATABASE)) or hosts.other_host(first) else first


class StateDir:
    def __init__(self, root: str | None = None) -> None:
        self.root = root or _default_state_dir()
        self.database = os.path.join(self.root, _DATABASE)
        self.lock = os.path.join(self.root, hosts.LOCK_FILE)
        self.parsed_config = os.path.join(self.root, "config.cache")
        self.stopped_mark = os.path.join(self.root, "stopped")
        self.logs = os.path.join(self.root, "logs")
        self.daemon_log = os.path.join(self.logs, "daemon.log")
        self.daemon_output = os.path.join(self.logs, "daemon.out.log")
        self.runs = os.path.join(self.root, "runs")
        self.lingering = os.path.join(self.root, "lingering")
        self.steps = os.path.join(self.root, "steps")
        self.look_alikes = os.path.join(self.root, "look-alikes")
        self.snapshots = os.path.join(self.root, "snapshots")
        self.mirrors = os.path.join(self.root, "mirrors")

    def socket(self, port: int) -> str:
        return socket_in(self.root, port)

    @property
    def gflow_state_dirs(self) -> list[str]:
        """Where gflow's saved state may be. It kept root's in root's home too."""
        return [self.root, user_state_dir()] if self.root == SYSTEM_STATE_DIR else [self.root]

    @property
    def other_host(self) -> str | None:
        """The system's directory is never shared, so a new name for the machine does not matter there."""
        return hosts.other_host(self.root, by_name=self.root != SYSTEM_STATE_DIR)

    def create(self) -> None:
        for directory in (self.root, self.logs, self.runs):
            os.makedirs(directory, mode=0o700, exist_ok=True)
