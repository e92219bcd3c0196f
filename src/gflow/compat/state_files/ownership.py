"""Whose an imported job is, and whether it may start without anyone looking at it first."""

from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct

_ROOT = 0


class HoldReason(Enum):
    """Why a job that was Queued is imported held."""

    AS_ROOT = auto()
    OTHER_ACCOUNT = auto()
    UNRUNNABLE = auto()


class Accounts(Struct, frozen=True):
    daemon: int
    file_owner: int
    uid_of: Callable[[str], int | None]


def owner(submitted_by: str, accounts: Accounts) -> tuple[int, HoldReason | None]:
    """gflow took the name on the client's word, so root's daemon starts nothing on the strength of it."""
    if accounts.daemon != _ROOT:
        return accounts.daemon, None
    named = accounts.uid_of(submitted_by)
    uid = accounts.file_owner if named is None else named
    return uid, HoldReason.AS_ROOT if uid == _ROOT else HoldReason.OTHER_ACCOUNT
