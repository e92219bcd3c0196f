import os
import shutil
from contextlib import suppress

import pytest

from vm import image
from vm.guest import Guest


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    if os.geteuid() != 0 or not all(map(shutil.which, ("qemu-system-x86_64", "mmdebstrap", "mkfs.ext4"))):
        pytest.fail("The guest needs root and the packages qemu-system-x86, mmdebstrap and e2fsprogs")
    directory = tmp_path_factory.mktemp("image")
    image.build(directory)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def powered_off(built, tmp_path):
    guest = Guest(built, tmp_path)
    yield guest
    with suppress(OSError, AssertionError):  # pytest shows this if the test has failed
        print(guest.run("journalctl -n 60 --no-pager; tail -n 20 {/var/lib,/home/*/.local/share}/gflow/logs/*", None))
    guest.cut_power()
    (tmp_path / "disk").unlink()


@pytest.fixture
def guest(powered_off):
    """A fresh machine with this checkout installed, and no daemon."""
    return powered_off.boot()


@pytest.fixture
def server(guest):
    """The same with the system service."""
    guest.install_service()
    return guest
