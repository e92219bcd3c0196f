"""What a run is charged for its GPUs, in budgets, fair share and every report.

At each moment, the jobs on a GPU pay for it in equal parts, and a MIG instance is its part of its card. So a card is
never charged more than once. Claims play no part: nothing enforces them, and a job that is alone has the whole GPU.
"""

import re
from bisect import bisect_right
from operator import attrgetter

from msgspec import Struct, structs

from gflow.model.gpus import Gpu, Machine

_MOST_KEPT = 100
_COMPUTE_PART = re.compile(r"(\d+)c\.(\d+)g")


class Share(Struct, frozen=True, array_like=True):
    """From `since` on, a run is charged for this many GPUs."""

    since: float
    gpus: float
    earlier_gpu_secs: float = 0


Shares = tuple[Share, ...]
"""Of one run, in order. A run that has had whole cards to itself has none."""


def part_of_card(gpu: Gpu, machine: Machine) -> float:
    """An instance is measured by its memory."""
    if gpu.instance_of is None:
        return 1
    in_instances = sum(_size(each) for each in machine.gpus if each.instance_of == gpu.instance_of)
    card_mb = machine.gpus[gpu.card].memory_mb if gpu.memory_mb else None
    return _size(gpu) / max(card_mb or 0, in_instances)


def _size(instance: Gpu) -> float:
    """Instances such as `1c.3g.40gb` have their memory in common."""
    part = _COMPUTE_PART.match(instance.profile or "")
    return (instance.memory_mb or 1) * (int(part[1]) / int(part[2]) if part else 1)


def gpu_secs(shares: Shares, gpus: int, start: float, until: float) -> float:
    """What a run that began at `start` on this many GPUs has cost by then."""
    if position := bisect_right(shares, until, key=attrgetter("since")):
        share = shares[position - 1]
        return share.earlier_gpu_secs + share.gpus * (until - share.since)
    return gpus * max(0.0, until - start)


def changed(shares: Shares, gpus: int, start: float, new: float, now: float) -> Shares:
    """A run's shares, if from now on it is charged for `new` GPUs."""
    now = max(now, shares[-1].since if shares else start)
    kept = [*(each for each in shares if each.since < now), Share(now, new, gpu_secs(shares, gpus, start, now))]
    if len(kept) > _MOST_KEPT:  # the briefest two neighbours become their mean, which keeps the total
        at = min(range(len(kept) - 2), key=lambda at: kept[at + 2].since - kept[at].since)
        first, following = kept[at], kept[at + 2]
        mean = (following.earlier_gpu_secs - first.earlier_gpu_secs) / (following.since - first.since)
        kept[at : at + 2] = [structs.replace(first, gpus=mean)]
    return tuple(kept)
