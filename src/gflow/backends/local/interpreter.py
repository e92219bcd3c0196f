"""Starting one of the standard-library-only modules in a bare interpreter."""

import os
import sys

import gflow


def bare_command(module: str) -> list[str]:
    """The command that calls the module's `main`, with no site packages and nothing from the environment."""
    root = os.path.dirname(os.path.dirname(gflow.__file__))
    code = f"import sys; sys.path.append(sys.argv[1]); from gflow.backends.local.{module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, root]
