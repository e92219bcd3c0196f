"""Taking over gflow's saved state. The importer is loaded only when there is something to import."""

import os
from collections.abc import Callable

from gflow.config.paths import StateDir
from gflow.daemon.settings import Checked

_SIGNS_OF_GFLOW = ("state.msgpack", "state.json", "state.journal.jsonl")


def import_at_first_start(state: StateDir, checked: Checked, tell: Callable[[str], None]) -> None:
    """Called with the lock held, before the database is opened."""
    signs = (os.path.join(state.root, name) for name in _SIGNS_OF_GFLOW)
    if not os.path.exists(state.database) and any(map(os.path.lexists, signs)):
        from gflow.daemon.importing import takeover

        takeover.at_first_start(state, checked, tell)
