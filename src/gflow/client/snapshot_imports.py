"""Makes a snapshot's jobs import its frozen code where an editable install points at the working tree.

This file is copied into each snapshot as `sitecustomize.py`, beside a link named `source` to the working tree. It runs
in the user's own Python, which may be old, so it imports little, and nothing of ours.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_HERE = os.path.dirname(os.path.realpath(__file__))
_ROOT, _SOURCE = os.path.dirname(_HERE), os.path.realpath(os.path.join(_HERE, "source"))


def _frozen(path: str) -> str:
    """The snapshot's copy, if it has one. What it only links to, such as a virtual environment, stays."""
    real = os.path.realpath(path)
    copy = _ROOT + real[len(_SOURCE) :]
    is_copied = (real + "/").startswith(_SOURCE + "/") and os.path.exists(copy) and os.path.realpath(copy) == copy
    return copy if is_copied else path


class _FrozenFinder:
    """Stands in for a finder that an editable install has added, as setuptools does for a project without `src/`."""

    def __init__(self, finder: object) -> None:
        self._finder = finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        spec = self._finder.find_spec(name, path, target)  # type: ignore[attr-defined]
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.origin = spec.loader.path = _frozen(spec.origin)
            if spec.submodule_search_locations:
                spec.submodule_search_locations = list(map(_frozen, spec.submodule_search_locations))
        return spec


def _run_the_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if os.path.realpath(entry) != _HERE]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if __name__ != "gflow.client.snapshot_imports":
    sys.path[:] = map(_frozen, sys.path)
    sys.meta_path[:] = [
        _FrozenFinder(each) if "editable" in getattr(each, "__module__", "") else each  # type: ignore[misc]
        for each in sys.meta_path
    ]
if __name__ == "sitecustomize":
    _run_the_hidden_sitecustomize()
