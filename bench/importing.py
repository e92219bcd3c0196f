"""The first start on a long history saved by gflow."""

import tempfile
import time
from pathlib import Path

import msgspec
import psutil

from bench.figures import duration, print_table, verdict
from tests.compat.old_states import SAMPLES, save
from tests.support.lab import Lab

_TARGET_SECS = 15


def _history(count: int) -> dict[str, object]:
    """The jobs of a real state over and over. Each has its own command, so that no two share a stored spec."""
    state = msgspec.msgpack.decode((SAMPLES / "0.4.18" / "state.msgpack").read_bytes())
    sample = list(zip(state["job_specs"], state["job_runtimes"], strict=True))
    specs, runtimes = [], []
    for position in range(count):
        spec, runtime = sample[position % len(sample)]
        shift, job_id = position - position % len(sample), position + 1
        links = {key: spec[key] and spec[key] + shift for key in ("depends_on", "redone_from", "retried_from")}
        links["depends_on_ids"] = [other + shift for other in spec["depends_on_ids"]]
        specs.append(spec | links | {"command": f"python train.py --seed {job_id}", "run_name": f"gjob-{job_id}-train"})
        runtimes.append(runtime | {"id": job_id})
    return state | {"job_specs": specs, "job_runtimes": runtimes, "next_job_id": count + 1}


def run(quick: bool) -> None:
    count = 5000 if quick else 100_000
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        lab = Lab(Path(root))
        try:
            size = save(lab.state, _history(count)).stat().st_size
            began = time.perf_counter()
            lab.start(gpus=8)
            secs = time.perf_counter() - began
            lab.job(count)
            memory = psutil.Process(lab.pid).memory_info().rss
        finally:
            lab.close()
    target = "" if quick else verdict(f"under {_TARGET_SECS} s", secs < _TARGET_SECS)
    rows = [
        (f"First `gflowd start` on {count:,} jobs of gflow ({size >> 20} MiB)", duration(secs), target),
        ("Daemon's RSS after it", f"{memory >> 20} MiB", ""),
    ]
    print_table(["Measure", "Result", "Target"], rows)
