"""The queues under test, each on a scratch machine of its own with stand-in GPUs, or as many slots."""

import http.client
import json
import os
import select
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from unittest import SkipTest

import psutil

from tests.support.lab import BIN, Lab, until
from tests.support.nvml import Nvml
from tests.support.slurm import SYSTEM_PATH, Slurm, system_program
from tests.support.stock import VERSION, peer_bin, stock_bin

_TIMEOUT_SECS = 300
_HYPERQUEUE = "0.27.0"
_PUEUE = Path(__file__).parents[1] / ".tools" / "pueue" / "bin"
Kind = TypeVar("Kind", bound="Queue")


class Queue:
    name: str
    submit: tuple[str, ...]
    """The command that queues a job for one GPU or slot, with that number as its last word."""

    def __init__(self, lab: Lab, slots: int, stack: ExitStack) -> None:
        self.lab, self.slots, self._stack = lab, slots, stack
        self.nvml = Nvml(lab.root / "nvml", gpus=slots)
        lab.env |= self.nvml.env

    @classmethod
    def why_missing(cls) -> str | None:
        return None

    def start(self) -> None:
        raise NotImplementedError

    def time(self, *command: str) -> float:
        """The wall time of a command, which must succeed."""
        with tempfile.TemporaryFile() as errors:
            began = time.perf_counter()
            process = self.lab.spawn(*command, stdout=subprocess.DEVNULL, stderr=errors)
            exited = os.pidfd_open(process.pid)  # `wait` with a timeout polls, too coarsely for this
            select.select([exited], [], [], _TIMEOUT_SECS)
            elapsed = time.perf_counter() - began
            os.close(exited)
            if process.wait(timeout=1):
                errors.seek(0)
                raise RuntimeError(f"{' '.join(command)} failed: {errors.read().decode(errors='replace')}")
        return elapsed

    @property
    def submit_wide(self) -> tuple[str, ...]:
        """The command that queues a job for all the slots."""
        return (*self.submit[:-1], str(self.slots))

    def submit_many(self, count: int, *command: str) -> None:
        for _ in range(count):
            self.time(*self.submit, *command)

    def occupy(self) -> None:
        """Runs a job that keeps all later ones waiting until `vacate`."""
        os.mkfifo(self.lab.work / "gate")
        (self.lab.work / "occupy.sh").write_text(": > occupied; read -r < gate\n")
        self.time(*self.submit_wide, "bash", "occupy.sh")
        self.until_occupied()

    def until_occupied(self) -> None:
        until((self.lab.work / "occupied").exists, f"the gatekeeper of {self.name} to start")

    def vacate(self) -> None:
        (self.lab.work / "gate").write_text("\n")

    def nudge(self) -> None:
        """Gives an event to a scheduler that may be idle for want of one."""


class HttpQueue(Queue):
    def submit_many(self, count: int, *command: str) -> None:
        self.time(*self.submit, "--array", f"1-{count}", *command)

    def job(self, **fields: object) -> dict[str, object]:
        return {"command": "true", "gpus": 1, "run_dir": str(self.lab.work), "submitted_by": "u1", **fields}

    def connect(self) -> closing[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection("127.0.0.1", self.lab.port, timeout=_TIMEOUT_SECS)
        connection.connect()
        return closing(connection)

    def time_get(self, path: str) -> float:
        with self.connect() as connection:
            began = time.perf_counter()
            connection.request("GET", path)
            response = connection.getresponse()
            response.read()
        if response.status != http.client.OK:
            raise RuntimeError(f"GET {path} gave {response.status}")
        return time.perf_counter() - began

    def fill(self, count: int) -> None:
        """With jobs that must wait, in thousands."""
        with self.connect() as connection:
            for _ in range(count // 1000):
                last = post(connection, "/jobs/batch", [self.job()] * 1000)[-1]["id"]
        self.expect(last, "Queued")

    def expect(self, job_id: int, state: str) -> None:
        if (found := self.lab.job(job_id)["state"]) != state:
            raise RuntimeError(f"job {job_id} of {self.name} is {found}, not {state}, so the figure would be wrong")


def post(connection: http.client.HTTPConnection, path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    connection.request("POST", path, data, {"Content-Type": "application/json"} if data else {})
    response = connection.getresponse()
    answer = response.read()
    if response.status >= 300:
        raise RuntimeError(f"POST {path} gave {response.status}: {answer.decode(errors='replace')}")
    return json.loads(answer)


class Ours(HttpQueue):
    name = "pygflow"
    submit = (str(BIN / "gbatch"), "--gpus", "1")

    def start(self) -> None:
        self.time(str(BIN / "gflowd"), "start")

    def fill(self, count: int) -> None:
        for done in range(0, count, 100_000):
            self.submit_many(min(count - done, 100_000), "true")

    def memory_mb(self) -> int:
        return psutil.Process(self.lab.pid).memory_info().rss >> 20


class Gflow(HttpQueue):
    _EXECUTOR = "tmux" if shutil.which("tmux") else "process"
    name = f"gflow {VERSION} ({_EXECUTOR})"
    _parked: int | None = None

    @classmethod
    @cache
    def why_missing(cls) -> str | None:
        try:
            stock_bin()
        except SkipTest as reason:
            return str(reason)
        return None

    def start(self) -> None:
        self.submit = (str(stock_bin() / "gbatch"), "--gpus", "1")
        self.lab.env["PATH"] = f"{stock_bin()}:{os.environ['PATH']}"
        # Its jobs report their end with gcancel, from a login shell, whose PATH /etc/profile may have reset.
        Path(self.lab.env["HOME"], ".profile").write_text(f"export PATH={shlex.quote(self.lab.env['PATH'])}\n")
        self.lab.configure(
            f'[daemon]\nhost = "127.0.0.1"\ngpu_poll_interval_secs = 1\n[executor]\ntype = "{self._EXECUTOR}"\n'
        )
        # In the foreground, since `gflowd start` would use the account's systemd unit if there is one.
        self._daemon = self.lab.spawn("gflowd", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        until(self._answers, f"{self.name} to answer", _TIMEOUT_SECS)

    def stop(self) -> None:
        self._daemon.kill()
        self._daemon.wait()

    def _answers(self) -> bool:
        with suppress(ConnectionError):
            return bool(self.lab.get("/health"))
        return False

    def nudge(self) -> None:
        with self.connect() as connection:
            if self._parked is None:
                self._parked = post(connection, "/jobs", self.job(gpus=self.slots + 1, priority=0))["id"]
            for verb in ("hold", "release"):
                post(connection, f"/jobs/{self._parked}/{verb}")


class TaskSpooler(Queue):
    name = "task-spooler"
    submit = (shutil.which("tsp") or "tsp", "-N", "1")

    @classmethod
    def why_missing(cls) -> str | None:
        return None if shutil.which("tsp") else "tsp is not installed"

    def start(self) -> None:
        self.lab.env |= {"TS_SOCKET": str(self.lab.root / "tsp.sock"), "TMPDIR": str(self.lab.root)}
        self.time(self.submit[0], "-S", str(self.slots))


class HyperQueue(Queue):
    """Its package has no commands, so one process is its server, worker and client."""

    name = f"HyperQueue {_HYPERQUEUE}"
    _ALONE = ("unshare", "--map-root-user", "--net", "--uts")

    @classmethod
    @cache
    def why_missing(cls) -> str | None:
        if not shutil.which("unshare") or subprocess.run([*cls._ALONE, "true"], capture_output=True).returncode:
            return "it cannot be given a network of its own"
        try:
            cls._python()
        except SkipTest as reason:
            return str(reason)
        return None

    @staticmethod
    def _python() -> str:
        return str(peer_bin(f"hyperqueue-{_HYPERQUEUE}", f"hyperqueue=={_HYPERQUEUE}") / "python")

    def start(self) -> None:
        self.lab.env["TMPDIR"] = str(self.lab.root)

    def occupy(self) -> None:
        """Its worker starts only once all jobs are queued."""

    def submit_many(self, count: int, *command: str) -> None:
        self._words = (str(self.slots), str(count), *command)

    def vacate(self) -> None:
        self.time(*self._ALONE, self._python(), "-P", str(Path(__file__).with_name("hyperqueue_run.py")), *self._words)


class Pueue(Queue):
    name = "pueue"
    submit = (str(_PUEUE / "pueue"), "add", "--")

    @classmethod
    @cache
    def why_missing(cls) -> str | None:
        conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if conda and not (_PUEUE / "pueue").exists():
            install = [conda, "create", "-y", "-p", _PUEUE.parent, "-c", "conda-forge", "pueue"]
            subprocess.run(install, capture_output=True)
        return None if (_PUEUE / "pueue").exists() else "it could not be installed from conda-forge"

    def start(self) -> None:
        Path(self.lab.env["XDG_RUNTIME_DIR"]).mkdir(exist_ok=True)
        self.lab.spawn(_PUEUE / "pueued", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        until(lambda: self.lab.run(self.submit[0], "parallel", self.slots, code=None).returncode == 0, "pueued")

    def occupy(self) -> None:
        self.time(self.submit[0], "pause")

    def vacate(self) -> None:
        self.time(self.submit[0], "start")


class RealSlurm(Queue):
    name = "Slurm"

    @classmethod
    def why_missing(cls) -> str | None:
        missing = [name for name in ("munged", "slurmctld", "slurmd") if not shutil.which(name, path=SYSTEM_PATH)]
        return f"{missing[0]} is not installed" if missing else None

    def start(self) -> None:
        """It has two nodes of four GPUs, so for one slot a job takes a whole node, and the other is drained."""
        self._slurm = self._stack.enter_context(Slurm())
        self.lab.env |= self._slurm.env
        self.submit = (system_program("sbatch"), "-o/dev/null", f"--gres=gpu:{4 if self.slots == 1 else 1}", "--wrap")
        if self.slots == 1:
            self._slurm.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=bench")

    def submit_many(self, count: int, *command: str) -> None:
        self.time(self.submit[0], f"--array=1-{count}", *self.submit[1:], shlex.join(command))

    def occupy(self) -> None:
        self._slurm.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")

    def vacate(self) -> None:
        self._slurm.run("scontrol", "update", "PartitionName=gpu", "State=UP")


def present(*kinds: type[Kind]) -> list[type[Kind]]:
    """Says which are left out, and why."""
    for kind in kinds:
        if reason := kind.why_missing():
            print(f"Skipped {kind.name}: {reason}.\n")
    return [kind for kind in kinds if not kind.why_missing()]


@contextmanager
def busy(kind: type[Kind], slots: int = 1) -> Iterator[Kind]:
    """A running queue whose GPUs are occupied by job 1. No process or file of it is left afterwards."""
    with ExitStack() as stack:
        lab = Lab(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        stack.callback(lab.close)
        lab.env = {name: value for name, value in lab.env.items() if not _would_interfere(name)}
        queue = kind(lab, slots, stack)
        queue.start()
        queue.occupy()
        yield queue


def _would_interfere(variable: str) -> bool:
    """gflow's clients obey a proxy even for loopback, and an installed Python program has its byte code."""
    return variable.lower().endswith("_proxy") or variable.startswith(("TS_", "PYTHONDONTWRITEBYTECODE"))
