"""The steps of an import, and what must hold before them."""

import gc
import os
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from msgspec import structs

from gflow.compat.importing import MARK, ImportSettings, leave_mark, old_daemon, report
from gflow.compat.inherited import backend, traces
from gflow.compat.state_files import conversion, files, writing
from gflow.compat.state_files.ownership import Accounts
from gflow.config import lock
from gflow.config.paths import StateDir
from gflow.machine import accounts, host
from gflow.model.errors import Conflict
from gflow.model.quotas import Quotas
from gflow.model.rules import Controls, GpuSetting
from gflow.model.text.units import plural
from gflow.store.database import Store

Tell = Callable[[str], None]
_Settings = TypeVar("_Settings", Controls, Quotas)


def at_first_start(directory: str, state: StateDir, settings: ImportSettings, tell: Tell) -> None:
    old_daemon.refuse_if_running(directory, None)  # the port is ours by now
    if files.has_state(directory):
        for line in _take_over(directory, state, settings, tell):
            tell(line)


def by_hand(path: str, state: StateDir, settings: ImportSettings, tell: Tell) -> list[str]:
    state.create()
    held = lock.acquire(state, settings.port)
    try:
        last_id, controls = _left_by_empty_queue(state)
        for directory in state.gflow_state_dirs:
            if os.path.exists(mark := os.path.join(directory, MARK)):
                raise Conflict(
                    "gflow's state was imported here before, and its jobs would run twice;"
                    f" restore a backup with gflowd restore, or remove {mark} if they have not run"
                )
        old_daemon.refuse_if_running(_directory(path), (settings.host, settings.port))
        lines = _take_over(path, state, settings, tell, last_id, controls)
        leave_mark(state.root)
        return [*lines, "Start the daemon with gflowd start."]
    finally:
        os.close(held)


def rehearse(path: str, state: StateDir, settings: ImportSettings, tell: Tell) -> list[str]:
    lines = _take_over(path, None, settings, tell)
    if lock.holder(state) is not None:
        lines.append(f"An import needs the gflowd of {state.root} to be stopped first.")
    if pid := old_daemon.find(_directory(path), (settings.host, settings.port)):
        lines.append(f"An import needs gflow's daemon to be ended first, with `kill -USR2 {pid}`.")
    return [*lines, "This was a dry run; nothing was changed."]


def _directory(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path)


def _left_by_empty_queue(state: StateDir) -> tuple[int, Controls | None]:
    """Its last id, and what its administrators have set."""
    if not os.path.exists(state.database):
        return 0, None
    with closing(Store(state.database)) as store:
        if store.connection.execute("SELECT 1 FROM jobs").fetchone():
            raise Conflict(
                f"{state.database} already has jobs, whose ids would clash with gflow's;"
                " move it away, or set XDG_DATA_HOME to import into another directory"
            )
        return store.next_id - 1, store.setting("controls", Controls, Controls())


def _overlaid(ours: _Settings, gflows: _Settings) -> _Settings:
    """Each field in which gflow had anything but the default is gflow's."""
    unset = type(gflows)()
    fields = structs.asdict(gflows).items()
    return structs.replace(ours, **{name: value for name, value in fields if value != getattr(unset, name)})


def _take_over(
    path: str,
    state: StateDir | None,
    settings: ImportSettings,
    tell: Tell,
    last_id: int = 0,
    ours: Controls | None = None,
) -> list[str]:
    """Returns the report. Without a state directory it only reads."""
    tell(f"Reading gflow's state in {path}")
    gc.disable()  # a long history makes many objects and no garbage
    try:
        found = files.read(path)
        converted = conversion.convert(found, Accounts(os.geteuid(), found.owner, accounts.uid_of), time.time())
        found.state.jobs.clear()
        converted.last_id = max(converted.last_id, last_id)
        if ours is not None:
            quotas = _overlaid(ours.quotas, converted.controls.quotas)
            controls = _overlaid(
                structs.replace(ours, configured_gpus=None, gpus_flag=GpuSetting()), converted.controls
            )
            next_id = max(ours.next_reservation_id, controls.next_reservation_id)
            converted.controls = structs.replace(controls, quotas=quotas, next_reservation_id=next_id)
        if (
            settings.gpus_configured and settings.allowed_gpus is None
        ):  # "all", which a start cannot tell from no setting
            converted.controls = structs.replace(converted.controls, allowed_gpus=None)
        running = [job for job in converted.jobs if job.id in converted.sessions]
        for job in running:
            job.backend = backend.NAME
        runs = traces.find(converted.sessions, running, found.directory, found.owner)
        lines = list(report.lines(found, converted, runs, settings.gpus_configured))
        if state is not None:
            stored = {backend.TRACES_SETTING: runs, "boot_id": host.boot_id()}
            logs = writing.install(converted, stored, found.directory, state, tell)
            brought = f" and {plural(logs, 'log')}" if logs else ""
            lines.append(f"Imported {plural(len(converted.jobs), 'job')}{brought} into {state.root}.")
        return lines
    finally:
        gc.enable()
