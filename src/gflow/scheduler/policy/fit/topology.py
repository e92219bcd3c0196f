"""Which GPUs and cores belong together."""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, combinations, islice, zip_longest
from math import comb

from gflow.model.gpus import Machine

Distances = tuple[tuple[int, ...], ...]

_MOST_SETS_COMPARED = 500


@lru_cache(maxsize=4096)
def best_first(distances: Distances, candidates: tuple[int, ...], free: tuple[int, ...], count: int) -> list[int]:
    """The candidates, led by the set whose worst link is best. Of equals, the one that breaks the fewest good links."""

    def badness(chosen: Collection[int]) -> tuple[int, int, list[int]]:
        within = [distances[one][other] for one, other in combinations(chosen, 2)]
        broken = sorted(distances[one][other] for one in chosen for other in free if other not in chosen)
        return max(within, default=0), sum(within), [-distance for distance in broken]

    best = min(_sets(distances, candidates, count), key=badness, default=())
    return [*best, *(index for index in candidates if index not in best)]


def _sets(distances: Distances, candidates: tuple[int, ...], count: int) -> Iterator[Collection[int]]:
    if comb(len(candidates), count) <= _MOST_SETS_COMPARED:
        yield from combinations(candidates, count)
        return
    for first in candidates:
        chosen = [first]
        while len(chosen) < count:
            rest = (index for index in candidates if index not in chosen)
            chosen.append(min(rest, key=lambda index: sorted((distances[index][i] for i in chosen), reverse=True)))
        yield chosen


def choose_cores(machine: Machine, taken: Iterable[int], gpus: Collection[int], count: int) -> tuple[int, ...] | None:
    """Free cores, an equal part near each GPU as far as that goes. None if the job cannot be pinned."""
    busy = set(taken)
    free = [core for core in machine.cores if core not in busy]
    if not 0 < count <= len(free):
        return None
    neighbourhoods = dict.fromkeys(frozenset(gpu.near_cores) for gpu in machine.gpus if gpu.index in gpus)
    near = ([core for core in free if core in cores] for cores in neighbourhoods)
    in_turn = (core for row in zip_longest(*near) for core in row if core is not None)
    # A job with no GPU takes from the far end, since GPUs are given out from the near one.
    return tuple(sorted(islice(dict.fromkeys(chain(in_turn, free if gpus else reversed(free))), count)))
