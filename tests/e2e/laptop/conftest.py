import pytest

from tests.support.lab import Lab, until
from tests.support.server import UIDS, Server
from tests.support.sshd import HOST, Sshd


@pytest.fixture
def far(tmp_path):
    """A server with no daemon yet, which cannot see the laptop's files."""
    server = Server(before=[("mount", "-t", "tmpfs", "none", tmp_path)])
    yield server
    server.close()


@pytest.fixture
def sshd(far):
    env = {name: value for name, value in far.env.items() if name not in ("HOME", "USER", "SHELL")}
    with Sshd(env, far.inside) as sshd:
        sshd.admit("owner", UIDS["owner"])
        yield sshd


@pytest.fixture
def bare_laptop(tmp_path, sshd):
    """It logs in as `owner`, and works in `project` under its own home."""
    laptop = Lab(tmp_path)
    laptop.work = laptop.root / "home" / "project"
    laptop.work.mkdir()
    options = ["-F", str(sshd.client_config), "-l", "owner", "-i", str(sshd.root / "owner")]
    laptop.settings = f"[client]\nssh_options = {options}\n"
    laptop.configure(f'{laptop.settings}ssh = "{HOST}"\n')
    yield laptop
    try:
        sshd.stop()
        until(lambda: not laptop.processes(), "ssh to end with its server")
    finally:
        laptop.close()


@pytest.fixture
def laptop(far, bare_laptop):
    far.start()
    return bare_laptop


@pytest.fixture
def project(laptop):
    """The laptop's directory as a git repository."""
    (laptop.work / ".gitignore").write_text("data\n")
    (laptop.work / "main.sh").write_text("echo first\n")
    (laptop.work / "lib").mkdir()
    (laptop.work / "lib" / "old.txt").write_text("old\n")
    laptop.run("sh", "-c", "git init -q && git add . && git -c user.name=u -c user.email=u@example.org commit -qm one")
    return laptop.work
