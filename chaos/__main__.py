"""Runs a mixed workload while it kills the queue's processes, and then checks the queue's promises."""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaos import checks
from chaos.evidence import Evidence
from chaos.run import Run
from chaos.stage import Stage

_PROGRESS_EVERY_SECS = 30
_BREACHES_SHOWN = 10


async def _run(stage: Stage, options: argparse.Namespace) -> Evidence:
    run = Run(stage, options.seed, options.jobs, options.kills)
    loop, began, due = asyncio.get_running_loop(), time.monotonic(), _PROGRESS_EVERY_SECS
    loop.add_signal_handler(signal.SIGTERM, run.wind_down)

    def progress(text: str) -> None:
        nonlocal due
        if (elapsed := time.monotonic() - began) >= due:
            due = elapsed + _PROGRESS_EVERY_SECS
            print(f"{elapsed:5.0f} s: {text}", flush=True)

    seen = await run.go(progress)
    seen.tally["seconds"] = round(time.monotonic() - began)
    return seen


def main() -> int:
    epilog = "TERM ends the run early, and still checks it."
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__, epilog=epilog)
    parser.add_argument("--seed", type=int, default=1, help="of the workload and the faults; timing still varies")
    parser.add_argument("--jobs", type=int, default=20_000, help="to submit, not counting retries")
    parser.add_argument("--kills", type=int, default=500, help="of the daemon")
    parser.add_argument("--one-account", action="store_true", help="as it is without root")
    options = parser.parse_args()
    stage, kept = Stage(options.one_account), None
    try:
        print(f"Seed {options.seed}, with {len(set(stage.uids.values()))} of 4 users on an account of their own")
        seen = asyncio.run(_run(stage, options))
        if breaches := checks.breaches(seen):
            kept = Path(tempfile.mkdtemp(prefix="chaos-failure-"))
    finally:
        stage.close(kept)
    print(*(f"{count:>8,} {what}" for what, count in sorted(seen.tally.items())), sep="\n")
    for check in checks.CHECKS:
        found = breaches.get(check.__name__, [])
        print(f"{f'{len(found)} FAILED' if found else 'ok':>8} {check.__name__.replace('_', ' ')}")
        print(*(f"         - {text}\n" for text in found[:_BREACHES_SHOWN]), sep="", end="")
    if kept:
        print(f"The journal, the database and the daemon's logs are in {kept}")
    return bool(breaches)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
