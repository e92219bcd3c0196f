"""The wall time of the submit command, beside that of the bare interpreter."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

from bench.figures import duration, percentile, print_table, ratio, verdict
from bench.queues import Gflow, Ours, Queue, TaskSpooler, busy, present

_TARGET_RATIO = 4
_WARM_UP = 3  # also compiles the byte code
_BARE = "`python -c pass`"


def _submit(queue: Queue) -> float:
    return queue.time(*queue.submit, "true")


def run(quick: bool) -> None:
    with ExitStack() as stack:
        plain, configured = (stack.enter_context(busy(Ours)) for _ in range(2))
        configured.lab.configure(f"[daemon]\nport = {configured.lab.port}\n")
        ours = {"pygflow, no config file": plain, "pygflow, config file": configured}
        peers = {kind.name: stack.enter_context(busy(kind)) for kind in present(Gflow, TaskSpooler)}
        commands: dict[str, Callable[[], float]] = {
            _BARE: partial(plain.time, sys.executable, "-c", "pass"),
            **{name: partial(_submit, queue) for name, queue in (ours | peers).items()},
        }
        rounds = [
            {name: command() for name, command in commands.items()} for _ in range(_WARM_UP + (15 if quick else 100))
        ][_WARM_UP:]
    samples = {name: [times[name] for times in rounds] for name in commands}
    bare = median(samples[_BARE])
    print_table(
        ["Command", "Median", "p95", "Median / interpreter", "Target"],
        [
            [
                name,
                duration(median(each)),
                duration(percentile(each, 95)),
                ratio(median(each), bare),
                verdict(f"at most {_TARGET_RATIO}x", median(each) <= _TARGET_RATIO * bare) if name in ours else "",
            ]
            for name, each in samples.items()
        ],
    )
    print(f"\n{len(rounds)} runs of each, in turns. Every job has to wait, so none starts meanwhile.")
