"""A copy of the live database. The daemon pauses only to copy it into memory, however slow the target's disk is."""

import asyncio
import logging
import os
import sqlite3
import tempfile
import time
from contextlib import closing, suppress

from msgspec import Struct

from gflow.config.paths import StateDir
from gflow.model.errors import Conflict, Invalid, Unavailable
from gflow.model.text import printable
from gflow.store import maintenance
from gflow.store.database import Store
from gflow.store.disk import sync

log = logging.getLogger(__name__)


class Backup(Struct):
    jobs: int
    size_bytes: int
    paused_secs: float
    """For how long the daemon did nothing else."""


async def back_up(store: Store, state: StateDir, path: str, force: bool) -> Backup:
    try:
        target = await asyncio.to_thread(_checked_target, state, path, force)
        began, now = time.perf_counter(), time.time()
        copy = maintenance.copy_to_memory(store)
        paused_secs = time.perf_counter() - began
        jobs, size = await asyncio.to_thread(_write, copy, target, force, now)
    except OSError as error:
        raise Invalid(f"Cannot write {printable(path)}: {error.strerror}; choose another place") from None
    except sqlite3.Error as error:
        raise Unavailable(f"Cannot write {printable(path)}: {error}; check the free space there") from None
    log.info("Backed up %d jobs to %s", jobs, printable(target))
    return Backup(jobs, size, paused_secs)


def _checked_target(state: StateDir, path: str, force: bool) -> str:
    if not os.path.isabs(path):
        raise Invalid(f"The backup's path must be absolute, and {path!r} is not")
    target, root = os.path.realpath(path), os.path.realpath(state.root)
    database = os.path.realpath(state.database)  # it may be a link to another disk
    if os.path.commonpath([target, root]) == root or target in (database + end for end in ("", "-wal", "-journal")):
        raise Invalid(f"{printable(path)} is among the daemon's own files; put the backup outside {printable(root)}")
    if os.path.exists(target) and not os.path.isfile(target):
        raise Invalid(f"{printable(path)} is not a regular file; give the name of a file to write")
    if os.path.exists(target) and not force:
        raise _exists(path)
    return target


def _exists(path: str) -> Conflict:
    return Conflict(f"{printable(path)} exists already; choose another name, or give --force")


def _write(copy: sqlite3.Connection, target: str, force: bool, now: float) -> tuple[int, int]:
    directory = os.path.dirname(target)
    with closing(copy):
        descriptor, draft = tempfile.mkstemp(prefix=".gflow-backup-", dir=directory)
        os.close(descriptor)
        try:
            maintenance.disarm(copy, now)
            with closing(sqlite3.connect(draft, isolation_level=None)) as file:
                file.execute("PRAGMA locking_mode = EXCLUSIVE")
                copy.backup(file)
                file.execute("PRAGMA journal_mode = DELETE")  # one file, which can be read on any file system
            sync(draft)
            size = os.path.getsize(draft)
            _publish(draft, target, force)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
        sync(directory)
        return maintenance.count_jobs(copy), size


def _publish(draft: str, target: str, force: bool) -> None:
    if not force:
        with suppress(OSError):  # unlike a rename it never overwrites, but not every file system has links
            os.link(draft, target)
            return
        if os.path.lexists(target):
            raise _exists(target)
    os.replace(draft, target)
