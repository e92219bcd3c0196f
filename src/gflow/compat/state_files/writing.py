"""Putting an import in place, whole or not at all."""

import os
import shutil
import sqlite3
import stat
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress

from gflow.compat.state_files.conversion import Converted
from gflow.config.paths import StateDir
from gflow.model.errors import Unavailable
from gflow.model.job import Job
from gflow.model.states import State
from gflow.store import copies
from gflow.store.database import Store
from gflow.store.disk import sync

_JOBS_AT_ONCE = 20_000


def install(
    converted: Converted, settings: Mapping[str, object], source: str, state: StateDir, tell: Callable[[str], None]
) -> int:
    """Returns how many logs were brought over. The database appears last, since it marks the import as done."""
    draft = f"{state.database}.importing"
    try:
        with ExitStack() as undo:
            copies.remove(draft)
            undo.callback(copies.remove, draft)
            _write(draft, converted, settings, tell)
            logs = _bring_logs(converted.jobs, os.path.join(source, "logs"), state.logs, undo)
            for suffix in copies.PARTS[1:]:  # SQLite would replay into this database what another one left
                _set_aside(state.database + suffix, undo)
            os.replace(draft, state.database)
            undo.pop_all()
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(
            f"Nothing was imported into {state.root} ({error}); mend that, or free some disk space, and try again"
        ) from None
    sync(state.root)
    return logs


def _write(path: str, converted: Converted, settings: Mapping[str, object], tell: Callable[[str], None]) -> None:
    jobs = converted.jobs
    with closing(Store(path)) as store:
        for first in range(0, len(jobs), _JOBS_AT_ONCE):
            store.save_jobs(jobs[first : first + _JOBS_AT_ONCE])
            if len(jobs) > _JOBS_AT_ONCE:
                tell(f"Wrote {min(first + _JOBS_AT_ONCE, len(jobs)):,} of {len(jobs):,} jobs")
        store.spend_ids(converted.last_id)
        store.save_usage(converted.usage)
        for key, value in {"controls": converted.controls, **settings}.items():
            store.save_setting(key, value)
        store.commit()
        # Closing would do this too, but would hide a failure, and only the main file is renamed.
        store.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _set_aside(path: str, undo: ExitStack) -> None:
    if os.path.lexists(path):
        aside = f"{path}.old.{int(time.time())}"
        os.rename(path, aside)
        undo.callback(os.rename, aside, path)


def _bring_logs(jobs: Sequence[Job], theirs: str, ours: str, undo: ExitStack) -> int:
    if not os.path.isdir(theirs) or os.path.samefile(theirs, ours):
        return 0
    names, brought = set(os.listdir(theirs)), 0
    keeper = os.stat(os.path.dirname(theirs)).st_uid
    os.chmod(ours, 0o700)  # until the daemon has closed each of them to other accounts
    for job in jobs:
        name = f"{job.id}.log"
        old, new = os.path.join(theirs, name), os.path.join(ours, name)
        if name not in names or not stat.S_ISREG((status := os.lstat(old)).st_mode):
            continue
        if os.geteuid() == 0 and keeper not in (0, status.st_uid):  # `logs` may lead to somebody else's files
            continue
        brought += 1
        if os.path.exists(new) and os.path.samestat(status, os.stat(new)):
            continue
        _set_aside(new, undo)
        undo.callback(_remove, new)
        try:
            os.link(old, new, follow_symlinks=False)
        except OSError:
            if job.state is State.RUNNING:  # a copy would miss what it has still to write
                os.symlink(old, new)
            else:
                shutil.copy2(old, new, follow_symlinks=False)
    sync(ours)
    return brought


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
