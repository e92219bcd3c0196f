"""Local accounts, and taking on their identity. Standard library only."""

import ctypes
import grp
import os
import pwd
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

_NO_SHELLS = ("nologin", "false", "true", "sync", "halt", "shutdown")
ACCOUNT_EXPIRED = "its owner's account has expired"


class _ShadowEntry(ctypes.Structure):
    """C's `struct spwd`. Python 3.13 dropped the module that read it."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("password", ctypes.c_char_p),
        ("password_ageing", ctypes.c_long * 5),
        ("expiry_day", ctypes.c_long),
        ("flag", ctypes.c_ulong),
    )


_getspnam_r = ctypes.CDLL(None).getspnam_r if sys.platform == "linux" else None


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
    def has_expired(self) -> bool:
        """By the date that `chage --expiredate` sets, which only root can read."""
        if _getspnam_r is None:
            return False
        entry, found, buffer = _ShadowEntry(), ctypes.c_void_p(), ctypes.create_string_buffer(4096)
        _getspnam_r(os.fsencode(self.name), ctypes.byref(entry), buffer, ctypes.c_size_t(4096), ctypes.byref(found))
        return bool(found) and bool(0 <= entry.expiry_day <= time.time() // 86400)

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


def name_of(uid: int) -> str:
    return _name_during(uid, int(time.monotonic() // 60))


@lru_cache(maxsize=1024)
def _name_during(uid: int, minute: int) -> str:
    """Kept for a minute at most, since a look-up may fail only for a moment."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def expired_among(uids: Iterable[int]) -> list[int]:
    """May wait for a directory server."""
    expired = []
    for uid in uids:
        with suppress(KeyError):
            expired += [uid] * Account(uid).has_expired
    return expired


def uid_of(name: str) -> int | None:
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        return None
