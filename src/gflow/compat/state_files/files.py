"""Which of the files in gflow's data directory hold its latest state.

`state.msgpack` is from gflow 0.4.11 on. `state.json`, from earlier releases, is read only without it.
`state.journal.jsonl` is one snapshot from gflow's recovery mode, and counts if it is not older than the state file. If
it has all the state file's jobs it wins, and the state file gives the quotas and fair share that a journal omits.
Otherwise only its new jobs are added.
"""

import os
import stat
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct, structs

from gflow.compat.state_files import JOURNAL, SNAPSHOTS, decoding
from gflow.compat.state_files.decoding import OldState, TooNew, UnreadableState
from gflow.model.errors import Invalid, NotFound
from gflow.model.quotas import Quotas
from gflow.model.text.units import plural

_Decoded = TypeVar("_Decoded")


class Found(Struct, kw_only=True):
    state: OldState
    path: str
    owner: int
    """The account that gflow's daemon, and so each of its jobs, ran as."""
    saved_at: float
    notes: list[str] = []

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path)


def has_state(directory: str) -> bool:
    return bool(_snapshots(directory)) or _has_content(os.path.join(directory, JOURNAL))


def read(path: str) -> Found:
    """A directory is read as a whole, and a file by itself."""
    if not os.path.lexists(path):
        raise NotFound(f"{path} does not exist; name gflow's data directory, such as ~/.local/share/gflow")
    if not os.path.isdir(path):
        found = _read_journal(path) if ".jsonl" in os.path.basename(path) else _read_snapshot(path, "")
    elif has_state(path):
        found = _read_directory(path)
    else:
        raise NotFound(f"{path} holds no state of gflow; name the directory that has state.msgpack or state.json")
    if found is None:
        raise Invalid(f"The journal in {path} holds no snapshot; put a state file there, or move the journal away")
    return found


def _has_content(path: str) -> bool:
    return os.path.exists(path) and os.path.getsize(path) > 0


def _snapshots(directory: str) -> list[str]:
    return [path for name in SNAPSHOTS if os.path.lexists(path := os.path.join(directory, name))]


def _read_directory(directory: str) -> Found | None:
    snapshots, journal = _snapshots(directory), os.path.join(directory, JOURNAL)
    has_journal = _has_content(journal)
    if not snapshots:
        return _read_journal(journal)
    # An older file is never taken in silence, but the way on names it.
    others = [os.path.basename(path) for path in (*snapshots[1:], *[journal] * has_journal)]
    found = _read_snapshot(snapshots[0], " and ".join(others))
    found.notes += [f"{path} is left over from an older release and was not read." for path in snapshots[1:]]
    if not has_journal:
        return found
    if os.path.getmtime(journal) < found.saved_at:
        found.notes.append(f"{journal} is older than the state file and was not read.")
    elif (later := _read_journal(journal, os.path.basename(found.path))) is None:
        found.notes.append(f"{journal} holds no snapshot and was ignored.")
    else:
        return _with_journal(found, later)
    return found


def _with_journal(found: Found, journal: Found) -> Found:
    old, new = found.state, journal.state
    known = {runtime.id for _, runtime in old.jobs}
    # gflow never deletes a job, so a journal that lacks one began empty, when the state file could not be read.
    if known <= {runtime.id for _, runtime in new.jobs}:
        state = structs.replace(
            new,
            next_job_id=max(old.next_job_id, new.next_job_id),
            usage=new.usage or old.usage,
            quotas=old.quotas if new.quotas == Quotas() else new.quotas,
        )
        note = f"The journal is newer than {found.path}, which gave only the quotas and fair share."
        return structs.replace(journal, state=state, notes=[*found.notes, note])
    if added := [job for job in new.jobs if job[1].id not in known]:
        old.jobs = sorted(old.jobs + added, key=lambda job: job[1].id)
        old.next_job_id = max(old.next_job_id, new.next_job_id)
    taken = f"only its {plural(len(added), 'new job')} came from it" if added else "it was ignored"
    found.notes.append(f"{journal.path} is newer but lacks jobs of the state file, so {taken}.")
    return found


def _read_snapshot(path: str, others: str) -> Found:
    # By content, since one release gave its copies of MessagePack files the name state.json.
    state = _decoded(path, others, lambda data: decoding.decode(data, data.lstrip()[:1] in (b"{", b"[")))
    return _found(path, state)


def _read_journal(path: str, others: str = "") -> Found | None:
    state = _decoded(path, others, decoding.decode_journal)
    return None if state is None else _found(path, state)


def _found(path: str, state: OldState) -> Found:
    status = os.stat(path)
    return Found(state=state, path=path, owner=status.st_uid, saved_at=status.st_mtime)


def _decoded(path: str, others: str, decode: Callable[[bytes], _Decoded]) -> _Decoded:
    try:
        with open(path, "rb") as file:
            if stat.S_ISCHR(os.fstat(file.fileno()).st_mode):  # which may have no end
                raise UnreadableState("is a device, not a file")
            return decode(file.read())
    except OSError as error:
        cause, remedy = f"cannot be read ({error.strerror})", "make it readable"
    except TooNew as error:
        cause, remedy = str(error), "install a newer pygflow"
    except UnreadableState as error:
        cause, remedy = str(error), "put a sound copy in its place"
    otherwise = f"to import {others} instead" if others else "to do without gflow's jobs"
    raise Invalid(f"gflow's {path} {cause}, so nothing was imported; {remedy}, or move it away {otherwise}")
