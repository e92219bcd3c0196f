"""job.sh by itself, in what Slurm cannot be made to do quickly or on cue."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

from gflow.backends.slurm import shell
from tests.support.lab import until


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command, env=(), **plan):
        for name in ("record", "signals"):
            (tmp_path / name).touch()
        plan = {"_run": tmp_path, "_directory": tmp_path, "_words": ["bash", "-c", command]} | plan
        script = shell.assign(**plan) + "find_real() { false; }\n" + shell.source("job.sh")
        variables = {"PATH": os.environ["PATH"], "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "TMPDIR": tmp_path}
        variables |= dict(env)
        started.append(subprocess.Popen(["bash", "-c", script], env=variables, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def record(directory):
    return dict(line.split(" ", 1) for line in (directory / "record").read_text().splitlines())


def log(directory):
    return (directory / "log").read_text() if (directory / "log").exists() else ""


@pytest.mark.parametrize(
    ("command", "status", "number"),
    [("true", 0, None), ("exit 143", 143, None), ("kill -TERM $$", 143, "15"), ("kill -USR1 $$", 138, "10")],
)
def test_an_exit_code_differs_from_a_signal(start, tmp_path, command, status, number):
    assert start(command).wait() == status
    assert (record(tmp_path)["status"], record(tmp_path).get("signal"), log(tmp_path)) == (str(status), number, "")


def test_the_command_ignores_no_signal(start, tmp_path):
    start("grep SigIgn /proc/$$/status").wait()
    assert int(log(tmp_path).split()[1], 16) & 0x7FFFFFFF == 0


def test_the_status_is_kept_when_all_are_told_to_end_at_once(start, tmp_path):
    job = start("trap 'exit 5' TERM; echo ready; sleep 600 & wait")
    until(lambda: log(tmp_path))
    os.killpg(job.pid, signal.SIGTERM)
    assert (job.wait(), record(tmp_path)["status"]) == (5, "5")


def test_a_program_may_go_on_saving_after_its_shell_has_died_and_then_its_scratch_goes(start, tmp_path):
    program = "trap 'sleep 0.3; ls $GFLOW_TMPDIR; exit' TERM; touch $GFLOW_TMPDIR/saved; echo ready; sleep 600 & wait"
    job = start(f'bash -c "{program}"; exit')
    until(lambda: log(tmp_path))
    os.killpg(job.pid, signal.SIGTERM)
    assert (job.wait(), log(tmp_path), list(tmp_path.glob("gflow-*"))) == (143, "ready\nsaved\n", [])


def test_a_second_job_for_one_run_does_nothing(start, tmp_path):
    assert (start("echo ran").wait(), start("echo ran").wait(), log(tmp_path)) == (0, 1, "ran\n")


def test_a_job_for_a_voided_run_does_nothing(start, tmp_path):
    (tmp_path / "claim").symlink_to("void")
    assert (start("echo ran").wait(), record(tmp_path), log(tmp_path)) == (1, {}, "")


def test_a_directory_that_the_node_lacks_is_the_reason(start, tmp_path):
    start("true", _directory="/no/such").wait()
    assert record(tmp_path)["error"] == "its directory /no/such does not exist on node n1"


def test_the_warning_goes_to_those_that_listen_for_it(start, tmp_path):
    listener = "import signal as s; s.signal(s.SIGUSR1, lambda *_: exit(print(1))); print(0, flush=True); s.pause()"
    job = start(f"python3 -c '{listener}'; echo 2", _warning=["USR1", "listeners"])
    until(lambda: log(tmp_path))
    job.send_signal(signal.SIGWINCH)
    assert (job.wait(), log(tmp_path)) == (0, "0\n1\n2\n")


def test_before_its_limit_only_the_program_gets_term_and_the_script_does_not_go_on(start, tmp_path):
    saves = "import os, signal as s; s.signal(15, lambda *_: exit(print(os.access(os.getenv('GFLOW_STOP_FILE'), 0))))"
    (tmp_path / "train.py").write_text(f"{saves}; print(0, flush=True); s.pause()")
    command = f"trap 'echo bye; exit' TERM; timeout 600 python3 {tmp_path}/train.py | cat; echo went on"
    job = start(command, _stops_in_time=True, _shells=["bash"], _launchers=["timeout"])
    until(lambda: log(tmp_path))
    job.send_signal(signal.SIGWINCH)
    job.wait()
    assert log(tmp_path) == "0\nTrue\nbye\n"


def test_a_conda_environment_is_activated(start, tmp_path):
    if not any(map(shutil.which, ("conda", "mamba", "micromamba"))):
        pytest.skip("no conda, mamba or micromamba is installed")
    prefix = tmp_path / "env"
    (prefix / "conda-meta").mkdir(parents=True)
    (prefix / "conda-meta" / "history").touch()
    start('echo "$CONDA_PREFIX"', {"HOME": str(tmp_path)}, _conda=prefix).wait()
    assert log(tmp_path) == f"{prefix}\n"


def test_any_bytes_survive_quoting():
    text = os.fsdecode(bytes(range(1, 256))) + "\\n'$(x)' é"
    script = shell.call("printf", "%s", text) + shell.call("printf", "%b", shell.escaped(b"\0\\c1"))
    assert subprocess.check_output(["bash"], input=script.encode("ascii")) == os.fsencode(text) + b"\0\\c1"
