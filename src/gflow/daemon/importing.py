"""Taking over gflow's saved state."""

from collections.abc import Callable

from gflow.config.paths import StateDir
from gflow.daemon.settings import Checked


def import_at_first_start(state: StateDir, checked: Checked, tell: Callable[[str], None]) -> None:
    """Called with the lock held, before the database is opened."""
