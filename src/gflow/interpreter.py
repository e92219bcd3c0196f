"""How one of our modules is run as a process of its own."""

import sys


def module_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working directory off the import path, so that a user's file cannot stand in for one of ours.
    return [sys.executable, "-P", "-m", module, *arguments]
