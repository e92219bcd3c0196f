"""Putting a backup in the place of the database, while no daemon runs. `gflowd restore` runs this module."""

import os
import re
import sqlite3
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from gflow import sockets
from gflow.backends.local.record import read_record
from gflow.config import lock
from gflow.config.paths import StateDir
from gflow.model.errors import GflowError, Invalid, Unavailable
from gflow.model.states import WAITING
from gflow.model.text.encoding import printable
from gflow.model.text.references import format_ids
from gflow.model.text.times import format_local
from gflow.model.text.units import plural
from gflow.store import copies, maintenance, schema
from gflow.store.database import Store
from gflow.store.disk import sync


def restore(state: StateDir, source: str) -> list[str]:
    """Returns what to tell the person."""
    if not os.path.isfile(source):
        raise Invalid(f"{source} is not a file; give one that gctl backup wrote")
    if os.path.exists(state.database) and os.path.samefile(source, state.database):
        raise Invalid(f"{source} is the daemon's own database; give a file that gctl backup wrote")
    state.create()
    held, draft = lock.acquire(state, port=0), f"{state.database}.restoring"
    try:
        copies.remove(draft)
        _copy(source, draft)
        with closing(Store(draft, is_copy=True)) as store:
            report = list(_prepare(store, state, os.path.getmtime(source)))
        sync(draft)
        if os.path.lexists(state.database):
            aside = f"{state.database}.replaced.{time.time_ns() // 10**6}"
            for part in copies.PARTS:
                with suppress(FileNotFoundError):
                    os.rename(state.database + part, aside + part)
            report.append(f"The database that was there is now {aside}.")
        copies.remove(state.database)  # a log without its database would be played into the new one
        os.rename(draft, state.database)
        sync(state.root)
    finally:
        copies.remove(draft)
        os.close(held)
    return [*report, "The queue is draining. Run gflowd start, release the jobs that should run, then gctl resume."]


def _copy(source: str, draft: str) -> None:
    # A plain copy of a state directory may have part of its data in a log beside it.
    mode = "mode=ro" if os.path.exists(f"{source}-wal") else "immutable=1"
    os.close(os.open(source, os.O_RDONLY))  # for a clearer error than SQLite's
    try:
        with closing(sqlite3.connect(f"{Path(source).absolute().as_uri()}?{mode}", uri=True)) as backup:
            if backup.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
                raise sqlite3.DatabaseError("it holds no queue")
            schema.check_is_ours(backup, source)
            copies.write(backup, draft)
        copies.verify(draft)
    except sqlite3.OperationalError as error:
        raise Unavailable(f"Cannot copy {source}: {error}; check the free space and the permissions") from None
    except sqlite3.DatabaseError as error:
        raise Invalid(f"{source} is not a whole backup ({error}); give another that gctl backup wrote") from None


def _prepare(store: Store, state: StateDir, written_at: float) -> Iterator[str]:
    marked = store.setting("disarmed", maintenance.Disarmed, maintenance.Disarmed(written_at))
    late = maintenance.disarm(store.connection, written_at)  # a plain copy has not been through this
    is_plain = bool(late.lost or late.held)
    made = late if is_plain else marked
    logged, last_id = _logs(state), store.next_id - 1
    runs = {int(name.partition(".")[0]) for name in os.listdir(state.runs) if re.match(r"[0-9]{1,10}\.", name)}
    present = _read_present(state, made.held)
    present_last_id, gone_on = present or (0, set())
    gone_on |= {job_id for job_id in made.held if job_id in runs or logged.get(job_id, 0) > made.at}
    store.spend_ids(max(last_id, present_last_id, *logged, *runs))
    store.write().execute("DELETE FROM settings WHERE key = 'disarmed'")
    store.commit()

    yield f"Restored {plural(maintenance.count_jobs(store.connection), 'job')} as of {format_local(made.at)}."
    if made.lost:
        yield f"Were running then, and are now Failed as lost: {format_ids(made.lost)}"
    if gone_on:
        yield f"Were queued then and have since started or ended, now held: {format_ids(gone_on)}"
    if rest := set(made.held) - gone_on:
        since = "have not started since" if present else "have no newer log here, but may have run"
        yield f"Were queued then and {since}, now held: {format_ids(rest)}"
    if store.next_id > last_id + 1:
        yield f"Came after the backup, and are forgotten: {format_ids(range(last_id + 1, store.next_id))}"
    yield f"The next job gets id {store.next_id}."
    for job_id, main in _still_running(state):
        yield f"Job {job_id} still runs (PID {main}), but outside the queue; let it end or end it before gctl resume."


def _logs(state: StateDir) -> dict[int, float]:
    """When each job's log was last written."""
    with os.scandir(state.logs) as entries:
        named = ((re.fullmatch(r"([0-9]{1,9})\.log", entry.name), entry) for entry in entries)
        return {int(match[1]): entry.stat(follow_symlinks=False).st_mtime for match, entry in named if match}


def _read_present(state: StateDir, queued: Collection[int]) -> tuple[int, set[int]] | None:
    """The last id of the database that is being replaced, and which of these jobs wait there no more."""
    if not os.path.exists(state.database) or not os.path.getsize(state.database):
        return None
    try:
        with closing(Store(state.database)) as store:
            last_id = store.next_id - 1
            if queued and last_id < max(queued):  # it was begun anew, and knows nothing of them
                return None
            return last_id, {n for n in queued if (job := store.job(n)) is None or job.state not in WAITING}
    except (GflowError, sqlite3.Error, ValueError, TypeError):  # being damaged is why it is replaced
        return None


def _still_running(state: StateDir) -> Iterator[tuple[str, object]]:
    for name in sorted(os.listdir(state.runs)):
        run, _, kind = os.path.join(state.runs, name).rpartition(".")
        if kind == "sock" and "ending" not in (record := read_record(f"{run}.record")):
            with suppress(OSError), sockets.connect_unix(f"{run}.sock"):
                yield name.partition(".")[0], record.get("main") or record.get("shepherd")


def main() -> int:
    try:
        print("\n".join(map(printable, restore(StateDir(), sys.argv[1]))))
    except GflowError as error:
        problem = str(error)
    except (OSError, sqlite3.Error) as error:
        problem = f"Cannot restore: {error}; check the free space and the permissions"
    else:
        return 0
    print(f"Error: {printable(problem)}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
