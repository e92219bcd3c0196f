"""Taking over gflow's saved state. The importer is loaded only when there is something to import."""

import os
from collections.abc import Callable

from gflow.config.paths import StateDir
from gflow.daemon.settings import Checked
from gflow.store import gflow_state


def import_at_first_start(state: StateDir, checked: Checked, tell: Callable[[str], None]) -> None:
    """Called with the lock held, before the database is opened."""
    for directory in state.places_of_gflow:
        signs = (os.path.join(directory, name) for name in gflow_state.FILES)
        if not os.path.exists(state.database) and any(map(os.path.lexists, signs)):
            from gflow.daemon.importing import takeover

            takeover.at_first_start(directory, state, checked, tell)
