"""A throwaway Slurm on loopback: nodes n1 and n2 in partition gpu, each with 8 CPUs, 16000 MB and 4 fake GPUs.

It has no slurmdbd and no cgroups. Anybody can run it; only root's runs other accounts' jobs.
"""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.lab import is_alive, until

NODES = ("n1", "n2")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PORTS = 40  # one for each daemon, and the rest for srun
# Slurm listens on the address of the host's name, and can be given no other.
_CALLED_LOCALHOST = """
#include <string.h>
int gethostname(char *name, size_t size) { strncpy(name, "localhost", size); return 0; }
"""


def system_program(name):
    return shutil.which(name, path=SYSTEM_PATH) or pytest.skip(f"{name} is not installed")


def end_processes(processes):
    """Kills them with their descendants."""
    doomed = []
    for process in processes:
        with suppress(psutil.Error):
            doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    until(lambda: not any(is_alive(process.pid) for process in doomed), "processes to end")


def _claim_ports(claims):
    """The first of a run of ports, held against parallel workers by a UDP socket."""
    for first in range(21000, 30000, _PORTS):
        with suppress(OSError), ExitStack() as attempt:
            attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", first))
            for port in range(first, first + _PORTS):
                socket.create_server(("127.0.0.1", port)).close()
            claims.push(attempt.pop_all())
            return first
    raise AssertionError("no free ports")


class Slurm:
    """Use it in a `with`. `env` is what Slurm's commands need to find it; `settings` are more lines of slurm.conf."""

    def __init__(self, settings="", inside=()):
        """`inside` is a command that its daemons run under, such as a `Server`'s."""
        self._inside = inside
        self._programs = {name: system_program(name) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
        self._settings, self._daemons, self._claims = settings, {}, ExitStack()

    def __enter__(self):
        self.root = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # a socket's path must be short
        self.root.chmod(0o755)
        self.env = {"SLURM_CONF": str(self.root / "slurm.conf")}
        try:
            self._configure()
            self._start_munge()
            self.start_controller()
            for node in NODES:
                self._launch(node, "slurmd", "-D", "-N", node)
            self._until(
                lambda: self.out("sinfo", "-pgpu", "-hN", "-o%T").split() == ["idle"] * len(NODES), "idle nodes"
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        def is_ours(process):
            with suppress(psutil.Error):
                if process.name() == "slurmstepd":  # its title has overwritten its variables
                    return any(file.path.startswith(f"{self.root}/") for file in process.open_files())
                return process.environ().get("SLURM_CONF") == self.env["SLURM_CONF"] and (
                    "SLURM_JOB_ID" in process.environ()
                )
            return False

        end_processes(psutil.Process(daemon.pid) for daemon in self._daemons.values())
        for daemon in self._daemons.values():
            daemon.wait()
        end_processes(filter(is_ours, psutil.process_iter()))
        self._claims.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def run(self, command, *arguments, code=0, env=None, **settings):
        """Runs one of Slurm's own commands, and checks its exit code unless `code` is None."""
        words = [system_program(command), *map(str, arguments)]
        env = {"PATH": SYSTEM_PATH} | self.env | (env or {})
        result = subprocess.run(words, env=env, capture_output=True, text=True, timeout=120, **settings)
        assert code in (None, result.returncode), f"{words} exited with {result.returncode}: {result.stderr}"
        return result

    def out(self, command, *arguments, **settings):
        return self.run(command, *arguments, **settings).stdout

    def states(self):
        """Of the jobs that it still remembers, by id."""
        return dict(line.split() for line in self.out("squeue", "-h", "-tall", "-o%i %T").splitlines())

    def submissions(self):
        """How many jobs it has ever accepted."""
        return self._log("slurmctld").count("_slurm_rpc_submit_batch_job: JobId=")

    def stop_controller(self):
        controller = self._daemons.pop("slurmctld")
        controller.terminate()  # it saves its state
        controller.wait()

    def start_controller(self):
        earlier = self._log("slurmctld").count("Running as primary")
        self._launch("slurmctld", "slurmctld", "-D")
        self._until(lambda: self._log("slurmctld").count("Running as primary") > earlier, "the controller")

    def _log(self, name):
        path = self.root / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def _launch(self, name, program, *arguments):
        with open(self.root / f"{name}.out", "ab") as output:
            self._daemons[name] = subprocess.Popen(
                [*self._inside, self._programs[program], *arguments],
                env={"PATH": SYSTEM_PATH} | self.env,
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                umask=0o022,
            )

    def _until(self, condition, what):
        def look():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, (self.root / f"{name}.out").read_text()
            return condition()

        until(look, what, timeout=60)

    def _start_munge(self):
        key = self.root / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._launch("munged", "munged", "-F", *(f"--{flag}={self.root}/munge.{end}" for flag, end in files.items()))
        self._until((self.root / "munge.sock").exists, "munged")

    def _loopback_host(self):
        with suppress(OSError):
            if (address := socket.gethostbyname(socket.gethostname())).startswith("127."):
                return socket.gethostname().partition(".")[0], address
        library = self.root / "localhost.so"
        compiler = [system_program("cc"), "-shared", "-fPIC", "-o", library, "-xc", "-"]
        subprocess.run(compiler, input=_CALLED_LOCALHOST, text=True, check=True)
        self.env["LD_PRELOAD"] = str(library)
        return "localhost", "127.0.0.1"

    def _configure(self):
        root, port, user = self.root, _claim_ports(self._claims), pwd.getpwuid(os.geteuid()).pw_name
        host, address = self._loopback_host()
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (root / name).mkdir()
        for index in range(4):  # Slurm sets CUDA_VISIBLE_DEVICES only for files that lead to devices
            (root / f"gpu{index}").symlink_to("/dev/null")
        (root / "gres.conf").write_text(f"Name=gpu Type=fake File={root}/gpu[0-3]\n")
        nodes = "\n".join(
            f"NodeName={node} NodeHostname={host} NodeAddr={address} Port={port + number}"
            " CPUs=8 RealMemory=16000 Gres=gpu:fake:4"
            for number, node in enumerate(NODES, 1)
        )
        (root / "slurm.conf").write_text(f"""\
ClusterName=throwaway
SlurmctldHost={host}({address})
SlurmctldPort={port}
SrunPortRange={port + len(NODES) + 1}-{port + _PORTS - 1}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.sock
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
GresTypes=gpu
{nodes}
PartitionName=gpu Nodes={",".join(NODES)} Default=YES MaxTime=INFINITE State=UP
{self._settings}
""")


@pytest.fixture
def slurm():
    with Slurm() as cluster:
        yield cluster
