"""A throwaway OpenSSH server on loopback, and the client's configuration for it. It touches nobody's ~/.ssh."""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.lab import free_port, until
from tests.support.slurm import SYSTEM_PATH, end_processes, system_program

HOST = "login"


class Sshd:
    """Use it in a `with`. `ssh -F client_config login` gets in, as any account that has been given a key."""

    def __init__(self, env, inside=()):
        """Every session has the variables of `env`. `inside` is a command that it runs under, such as a `Server`'s."""
        self._env, self._inside, self._server = env, inside, None
        self._program, self._keygen = system_program("sshd"), system_program("ssh-keygen")

    def __enter__(self):
        self.root = root = Path(tempfile.mkdtemp(prefix="sshd-", dir="/tmp"))
        root.chmod(0o755)
        self.client_config, self.port = root / "ssh_config", free_port()
        self._make_key(root / "host")
        self.admit(pwd.getpwuid(os.geteuid()).pw_name, os.geteuid())
        variables = " ".join(f'"{name}={value}"' for name, value in self._env.items())
        (root / "sshd_config").write_text(f"""\
ListenAddress 127.0.0.1:{self.port}
HostKey {root}/host
PidFile none
AuthorizedKeysFile {root}/%u.pub
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
SetEnv {variables}
""")
        (root / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {(root / 'host.pub').read_text()}")
        self.client_config.write_text(f"""\
Match exec "test -e {root}/%u.astray"
  Port {free_port()}
Host {HOST}
  HostName 127.0.0.1
  Port {self.port}
  IdentityFile {root}/%u
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile {root}/known_hosts
  UpdateHostKeys no
""")
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.root)

    def admit(self, name, uid):
        key = self.root / name
        self._make_key(key)
        os.chown(key, uid, -1)

    def misdirect(self, name):
        """That account's client goes to a port where nothing listens."""
        (self.root / f"{name}.astray").touch()

    def logins(self):
        return self._log().count("Accepted publickey")

    def refusals(self):
        return self._log().count("Connection closed by authenticating user")

    def start(self):
        if os.geteuid() == 0:  # root's sshd insists on it, and the system's service makes it likewise
            subprocess.run([*self._inside, "mkdir", "-p", "/run/sshd"], check=True)
        earlier = self._log().count("Server listening")
        options = ["-D", "-f", self.root / "sshd_config", "-E", self.root / "log"]
        self._server = subprocess.Popen(
            [*self._inside, self._program, *options], stdin=subprocess.DEVNULL, env={"PATH": SYSTEM_PATH}
        )

        def is_listening():
            assert self._server.poll() is None, self._log()
            return self._log().count("Server listening") > earlier

        until(is_listening, "sshd")

    def stop(self):
        """Cuts its connections too, whereupon their clients exit."""
        if self._server is not None:
            end_processes([psutil.Process(self._server.pid)])
            self._server.wait()
            self._server = None

    def _make_key(self, path):
        subprocess.run([self._keygen, "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)

    def _log(self):
        return (self.root / "log").read_text() if (self.root / "log").exists() else ""
