"""Taking over gflow's saved state. The importer is loaded only when there is something to import."""

import os
from collections.abc import Callable
from typing import NamedTuple

from gflow.compat import state_files
from gflow.config.paths import StateDir


class ImportSettings(NamedTuple):
    host: str
    port: int
    gpus_configured: bool
    allowed_gpus: tuple[int, ...] | None


def import_at_first_start(state: StateDir, settings: ImportSettings, tell: Callable[[str], None]) -> None:
    """Called with the lock held, before the database is opened."""
    for directory in state.gflow_state_dirs:
        signs = (os.path.join(directory, name) for name in state_files.FILES)
        if not os.path.exists(state.database) and any(map(os.path.lexists, signs)):
            from gflow.compat.importing import takeover

            takeover.at_first_start(directory, state, settings, tell)
