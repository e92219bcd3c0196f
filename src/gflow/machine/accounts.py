"""Local accounts, and taking on their identity. Standard library only."""

import grp
import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

_NO_SHELLS = ("nologin", "false", "true", "sync", "halt", "shutdown")


class Account:
    """Looking one up may ask a directory server, and so may take long."""

    def __init__(self, uid: int) -> None:
        """Raises `KeyError` if there is none."""
        entry = pwd.getpwuid(uid)
        self.uid, self.gid, self.name, self.home = uid, entry.pw_gid, entry.pw_name, entry.pw_dir
        self.shell = entry.pw_shell or "/bin/sh"
        self.gids = os.getgrouplist(self.name, self.gid)

    @property
    def can_log_in(self) -> bool:
        return os.path.basename(self.shell) not in _NO_SHELLS and os.path.exists(self.shell)

    @property
    def variables(self) -> dict[str, str]:
        """What a login begins with."""
        path = "/usr/local/bin:/usr/bin:/bin"
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name, "SHELL": self.shell, "PATH": path}

    def for_child(self, more_variables: Mapping[str, str]) -> dict[str, Any]:
        """The arguments with which `subprocess` starts a program as this account."""
        return {
            "user": self.uid,
            "group": self.gid,
            "extra_groups": self.gids,
            "env": {**self.variables, **more_variables},
        }

    def is_in(self, group: str) -> bool:
        try:
            return (int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid) in self.gids
        except (KeyError, ValueError):
            return False

    def take_groups(self) -> None:
        os.setgroups(self.gids)
        os.setresgid(self.gid, self.gid, self.gid)

    def become(self) -> None:
        """For good."""
        os.seteuid(0)
        self.take_groups()
        os.setresuid(self.uid, self.uid, self.uid)

    @contextmanager
    def acting(self) -> Iterator[None]:
        """With its rights alone, yet beyond the reach of its signals. For a process of one thread."""
        groups, gids = os.getgroups(), os.getresgid()
        self.take_groups()
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setresgid(*gids)
            os.setgroups(groups)


@lru_cache(maxsize=1024)
def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def uid_of(name: str) -> int | None:
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        return None
