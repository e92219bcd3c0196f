"""The tests call the API in their own process, from the environment and directory of a lab."""

import os
from contextlib import contextmanager

import pytest

import gflow
from tests.support.lab import Lab


@contextmanager
def _inside(lab):
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - lab.env.keys():
            patch.delenv(name)
        for name, value in lab.env.items():
            patch.setenv(name, value)
        patch.setenv("PYTEST_CURRENT_TEST", "")  # pytest removes it after each test
        patch.chdir(lab.work)
        yield lab


@pytest.fixture(scope="module")
def running_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("library"))
    try:
        yield lab.start()
    finally:
        lab.close()


@pytest.fixture
def here(running_lab):
    """A daemon with two GPUs, which the module's tests share. Each finds it with no live job."""
    with _inside(running_lab):
        yield running_lab
        client = gflow.Client()
        client.cancel(left := client.list(state="Queued,Hold,Running"))
        client.wait(left, 30)


@pytest.fixture
def client(here):
    return gflow.Client()


@pytest.fixture
def alone(lab):
    """A lab of the test's own, with no daemon yet."""
    with _inside(lab):
        yield lab
