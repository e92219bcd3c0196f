"""One guest under QEMU. It has no network: the tests talk to an agent in it, and SSH goes to its own loopback."""

import json
import os
import re
import select
import shlex
import socket
import subprocess
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from tests.support.lab import ENDED, until

PATIENCE_SECS = 300


def _accelerator():
    """Without the processor's help, a /dev/kvm may be there and still boot nothing."""
    has_kvm = os.access("/dev/kvm", os.W_OK) and re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return ("-accel", "kvm", "-cpu", "host") if has_kvm else ("-accel", "tcg", "-cpu", "qemu64")


class Guest:
    def __init__(self, image, directory):
        self._image, self._directory = image, directory
        self._numbers = count()
        self._qemu = self._agent = None
        subprocess.run(["cp", "--sparse=always", image / "disk", directory / "disk"], check=True)

    def boot(self, kernel_options=""):
        options = f"root=/dev/vda ro console=ttyS0 quiet mitigations=off {kernel_options}"
        # cache=none keeps the host's cache out of it, so that a cut loses all that the guest had not written out.
        self._qemu = subprocess.Popen(
            [
                *("qemu-system-x86_64", *_accelerator(), "-smp", "2", "-m", "1536", "-no-reboot"),
                *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "file:console.log"),
                *("-kernel", self._image / "kernel", "-initrd", self._image / "initrd", "-append", options),
                *("-drive", "file=disk,format=raw,if=virtio,cache=none", "-device", "virtio-rng-pci"),
                *("-chardev", "socket,id=agent,path=agent.sock,server=on,wait=off"),
                *("-device", "virtio-serial", "-device", "virtserialport,chardev=agent,name=agent"),
            ],
            cwd=self._directory,
        )
        until(self._connect, "QEMU to listen")
        until(self._answers, "the guest to boot; see its console.log", PATIENCE_SECS)
        self._replies = self._agent.makefile("rb")
        return self

    def _answers(self):
        """What is sent before the agent listens is lost."""
        self._send("true")
        return select.select([self._agent], (), (), 1)[0]

    def _connect(self):
        assert self._qemu.poll() is None, "QEMU did not start"
        self._agent = socket.socket(socket.AF_UNIX)
        self._agent.settimeout(PATIENCE_SECS)
        return self._agent.connect_ex(str(self._directory / "agent.sock")) == 0

    def cut_power(self):
        self._qemu.kill()
        self._qemu.wait()
        self._agent.close()

    def reboot(self, kernel_options=""):
        """Returns how many seconds the shutdown took."""
        began = time.monotonic()
        self._send("systemctl reboot")
        self._qemu.wait(PATIENCE_SECS)
        took = time.monotonic() - began
        self._agent.close()
        self.boot(kernel_options)
        return took

    def _send(self, script):
        number = next(self._numbers)
        self._agent.sendall(json.dumps({"number": number, "script": script}).encode() + b"\n")
        return number

    def run(self, script, code=0):
        """As root, outside any login. Returns both streams, and checks the exit code unless `code` is None."""
        number = self._send(script)
        for line in self._replies:
            with suppress(ValueError):
                reply = json.loads(line)
                if reply["number"] == number:
                    assert code in (None, reply["code"]), f"{script}\nexited with {reply['code']}: {reply['output']}"
                    assert "Traceback" not in reply["output"] or code is None, reply["output"]
                    return reply["output"]
        raise AssertionError(f"the guest went down during: {script}")

    def ssh(self, user, script, code=0):
        """Logs in, runs the script, and logs out."""
        return self.run(f"ssh {user}@localhost {shlex.quote(f'set -e; {script}')}", code)

    def write(self, path, text):
        self.run(f"printf %s {shlex.quote(text)} > {path}; chmod 755 {path}")

    def until(self, script):
        """Waits for the script to succeed."""
        self.run(f"timeout {PATIENCE_SECS - 10} bash -c {shlex.quote(f'until {script}; do sleep 0.5; done')}")

    def until_logged_out(self, user):
        """Until logind would have cleaned up after an account that does not linger."""
        self.until(f"! loginctl list-sessions --no-legend | grep -w {user}")
        self.ssh("admin", "true")  # a witness, which logs out later and has no jobs
        self.until("! loginctl list-users --no-legend | grep -w admin")

    def install_service(self):
        return self.ssh("admin", "sudo gflowd service install --system")

    def get(self, path):
        """Asks the daemon without Python's start-up, which is slow under emulation."""
        retries = "--retry 200 --retry-delay 1 --retry-connrefused"
        return json.loads(self.run(f"curl --silent --fail {retries} 'http://127.0.0.1:59000{path}'"))

    def jobs(self):
        return {job["id"]: job for job in self.get("/jobs")}

    def until_state(self, job_id, *states):
        def look():
            job = self.get(f"/jobs/{job_id}")
            assert job["state"] in states or job["state"] not in ENDED, (job["detail"], self.log(job_id))
            return job["state"] in states and job

        return until(look, f"job {job_id} to be {' or '.join(states)}", PATIENCE_SECS)

    def log(self, job_id):
        return self.run(f"cat /var/lib/gflow/logs/{job_id}.log", None)

    def until_logged(self, job_id, text):
        self.until(f"grep -qs {shlex.quote(text)} /var/lib/gflow/logs/{job_id}.log")
