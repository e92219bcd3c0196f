import pytest

from tests.support.look_alikes import SETTINGS, SlurmLab


@pytest.fixture(scope="package")
def running_node(tmp_path_factory):
    node = SlurmLab(tmp_path_factory.mktemp("look-alikes"))
    try:
        yield node.start(SETTINGS)
    finally:
        node.close()


@pytest.fixture
def node(running_node, tmp_path):
    """A shared daemon with two GPUs and eight CPUs. Each test finds no live job, and has a directory of its own."""
    running_node.work = tmp_path
    yield running_node
    running_node.clear()


@pytest.fixture
def own_node(tmp_path):
    """With no daemon yet."""
    node = SlurmLab(tmp_path / "own")
    yield node
    node.close()
