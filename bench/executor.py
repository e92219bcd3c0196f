"""Executor.map over trivial calls, beside starting as many interpreters.

The caller is a process of its own, in the environment of the scratch machine, and times both sides.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gflow
from bench.figures import duration, print_table, ratio, verdict
from tests.support.lab import Lab

_TARGET = 1.5
_BARE = "pass"
# Each function, and what an interpreter must run before it can load that.
_FUNCTIONS: dict[str, tuple[Callable[[int], int], str]] = {
    "an importable function": (abs, "import _pickle"),
    "a lambda": (lambda number: number, "import cloudpickle"),
}


def _interpreters(code: str, count: int, at_once: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(lambda _: subprocess.run([sys.executable, "-P", "-c", code], check=True), range(count)))
    return time.perf_counter() - began


def _map(function: Callable[[int], int], count: int, at_once: int) -> float:
    began = time.perf_counter()
    with gflow.Executor(max_concurrent=at_once) as executor:
        if list(executor.map(function, range(count))) != list(range(count)):
            raise RuntimeError("the results are wrong")
    return time.perf_counter() - began


def _measure(function: Callable[[int], int], code: str, count: int, at_once: int) -> tuple[float, dict[str, float]]:
    """Half of the interpreters start before the map and half after, so that a drift in the machine's load cancels."""
    before = {each: _interpreters(each, count // 2, at_once) for each in (code, _BARE)}
    mapped = _map(function, count, at_once)
    return mapped, {each: secs + _interpreters(each, count // 2, at_once) for each, secs in before.items()}


def run(quick: bool) -> None:
    count, at_once = 100 if quick else 1000, os.cpu_count() or 1
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        lab = Lab(root)
        try:
            lab.start()
            command = sys.executable, "-m", __name__, count, at_once
            results = json.loads(lab.spawn(*command, cwd=Path(__file__).parents[1], stderr=None).communicate()[0])
        finally:
            lab.close()
    target = f"at most {_TARGET}x"
    print_table(
        [f"{count:,} calls of", "`map`", "Interpreters that run", "Take", "Ratio", "Target"],
        [
            [
                name,
                duration(ours),
                f"`{code}`",
                duration(secs),
                ratio(ours, secs),
                verdict(target, ours <= _TARGET * secs),
            ]
            for name, (ours, bases) in results.items()
            for code, secs in bases.items()
        ],
    )
    print(f"\n{at_once} run at once. Each function's first row has the least that an interpreter needs to load it.")


if __name__ == "__main__":
    print(json.dumps({name: _measure(*how, *map(int, sys.argv[1:])) for name, how in _FUNCTIONS.items()}))
