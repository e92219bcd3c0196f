import pytest

from tests.support.slurm import Slurm


@pytest.fixture
def slurm():
    """Its commands give up on a dead controller within seconds."""
    with Slurm("MessageTimeout=3") as cluster:
        yield cluster
