import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.lab import Lab
from tests.support.server import Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path):
    """A scratch machine on which no daemon runs yet."""
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def queue(lab):
    """A scratch machine with a daemon and two GPUs."""
    return lab.start()


@pytest.fixture
def server():
    """A scratch server with real accounts, on which no daemon runs yet."""
    server = Server()
    yield server
    server.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Under CI nothing may be skipped: {report.longrepr[2]}"
    return report
