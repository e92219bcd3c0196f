"""Statistics from digests are those from the jobs themselves."""

import asyncio
from random import Random

import msgspec
import pytest

from gflow.daemon.stats import usage
from gflow.scheduler.events import Requeue
from gflow.store import digests, gpu_time, maintenance
from tests.support.core import Core


def figures(store, *question):
    def plain(tally):
        fields = msgspec.structs.asdict(tally) | {"longest": sorted(tally.longest)}
        return {name: round(value, 3) if isinstance(value, float) else value for name, value in fields.items()}

    total, groups = asyncio.run(usage.survey(store, *question))
    return plain(total), {name: plain(tally) for name, tally in groups.items()}


def drain(core, random):
    while core.running:
        core.now += random.randrange(100)
        core.exit(random.choice(list(core.running)), random.choice((0, 0, 1)))


@pytest.mark.parametrize("seed", range(4))
def test_digests_change_no_figure_even_after_a_requeue_or_a_prune(seed, monkeypatch):
    random, core = Random(seed), Core(gpus=(3, 8)[seed % 2])
    for _ in range(12):
        for _ in range(random.randrange(1, 8)):
            core.submit(user=random.choice("abc"), project=random.choice(("p", None)), gpus=random.randrange(3))
        drain(core, random)
    core.submit(hold=True)
    monkeypatch.setattr(gpu_time, "_PAGE", 2)
    questions = [(u, since, by) for u in (None, "a") for since in (None, 2000) for by in (None, "user", "project")]

    def compare():
        monkeypatch.setattr(digests, "BLOCK", 10**6)
        expected = [figures(core.store, *question) for question in questions]
        monkeypatch.setattr(digests, "BLOCK", 8)
        assert [figures(core.store, *question) for question in questions] == expected
        assert digests.stored(core.store, 1) is not None

    compare()
    core.do(Requeue([9]))
    drain(core, random)
    compare()
    maintenance.delete_jobs(core.store, [10, 11])
    compare()
