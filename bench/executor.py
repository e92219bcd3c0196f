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
_BARE, _LOADED = "pass", "import cloudpickle"
_BY_NAME, _BY_VALUE = "an importable function", "a lambda"


def _interpreters(code: str, count: int, at_once: int) -> None:
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(lambda _: subprocess.run([sys.executable, "-P", "-c", code], check=True), range(count)))


def _map(function: Callable[[int], int], count: int, at_once: int) -> None:
    with gflow.Executor(max_concurrent=at_once) as executor:
        if list(executor.map(function, range(count))) != list(range(count)):
            raise RuntimeError("the results are wrong")


def _measure(count: int, at_once: int) -> dict[str, float]:
    """The interpreters start half before and half after the map, so that a drift in the machine's load cancels."""

    def timed(way: Callable[[], None]) -> float:
        began = time.perf_counter()
        way()
        return time.perf_counter() - began

    def pair(code: str, name: str, function: Callable[[int], int]) -> dict[str, float]:
        before = timed(lambda: _interpreters(code, count // 2, at_once))
        mapped = timed(lambda: _map(function, count, at_once))
        return {name: mapped, code: before + timed(lambda: _interpreters(code, count // 2, at_once))}

    return pair(_BARE, _BY_NAME, abs) | pair(_LOADED, _BY_VALUE, lambda number: number)


def run(quick: bool) -> None:
    count, at_once = 100 if quick else 1000, os.cpu_count() or 1
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        lab = Lab(root)
        try:
            lab.start()
            caller = lab.spawn(
                sys.executable, "-m", __name__, count, at_once, cwd=Path(__file__).parents[1], stderr=None
            )
            secs = json.loads(caller.communicate()[0])
        finally:
            lab.close()
    print_table(
        [f"{count:,} calls of", "`map`", "Interpreters that run", "Take", "Ratio", "Target"],
        [
            [
                ours,
                duration(secs[ours]),
                f"`{base}`",
                duration(secs[base]),
                ratio(secs[ours], secs[base]),
                verdict(f"at most {_TARGET}x", secs[ours] <= _TARGET * secs[base]),
            ]
            for ours, base in ((_BY_NAME, _BARE), (_BY_VALUE, _LOADED), (_BY_VALUE, _BARE))
        ],
    )
    print(f"\n{at_once} run at once. A lambda can be loaded only by an interpreter that has imported cloudpickle.")


if __name__ == "__main__":
    print(json.dumps(_measure(*map(int, sys.argv[1:]))))
