"""Taking over from gflow: its saved state, and the jobs that it left running."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from unittest.mock import ANY

import psutil
import pytest

from tests.compat.old_states import RELEASES, SAMPLES, install, job, save, split
from tests.support.lab import free_port, is_alive, seconds, until
from tests.support.nvml import Nvml
from tests.support.stock import stock_bin

IS_ROOT = os.geteuid() == 0


def place(lab, release):
    lab.state.mkdir(parents=True)
    (sample,) = (SAMPLES / release).glob("state.*")
    return Path(shutil.copy(sample, lab.state))


def recorded(release, name):
    path = SAMPLES / release / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def comparable(fields):
    """Times are kept to the microsecond."""
    close = {
        key: pytest.approx(seconds(fields[key]), abs=2e-6) for key in fields if key.endswith("_at") and fields[key]
    }
    return fields | close


def in_seconds(fields):
    return fields | {key: seconds(fields[key]) for key in fields if key.endswith("_at") and fields[key]}


def expected_job(old, release):
    """With the intended differences."""
    job_id, expected = old["id"], comparable(old)
    expected.pop("alive", None)
    if old["state"] == "Running":
        expected |= {"state": "Failed", "finished_at": ANY, "reason": {"SystemError": ANY}}
    if release in ("0.4.10", "0.4.12"):
        name = "" if old["run_name"] == f"gflow-job-{job_id}" else "-" + old["run_name"].replace(".", "_")
        expected["run_name"] = f"gjob-{job_id}{name}"
        if old["state"] == "Queued":
            expected["reason"] = "WaitingForDependency"
    return expected


@pytest.mark.parametrize("release", RELEASES)
def test_a_sample_is_served_as_gflow_served_it(lab, release):
    if IS_ROOT:  # whose daemon would hold the queued jobs
        install(place(lab, release).parent, lab.state)
    else:
        place(lab, release)
    lab.start(gpus=8)
    jobs = {each["id"]: in_seconds(each) for each in lab.get("/jobs")}
    assert len(jobs) == len(recorded(release, "jobs"))
    for old in recorded(release, "jobs"):
        assert {key: jobs[old["id"]][key] for key in old if key != "alive"} == expected_job(old, release)
    if reservations := recorded(release, "reservations"):
        found = lab.get("/reservations") + lab.get("/reservations?status=cancelled")
        assert list(map(in_seconds, found)) == list(map(comparable, reservations))
    if quotas := recorded(release, "quotas"):
        assert {key: lab.get("/quotas")[key] for key in quotas} == quotas
    assert lab.submit("true") == len(jobs) + 1


def test_the_first_start_imports_once_and_leaves_the_old_file(lab):
    path = place(lab, "0.4.15")
    before = path.read_bytes(), path.stat().st_mtime_ns
    lab.env["GFLOW_RESOURCES__GPUS"] = "8"
    said = lab.run("gflowd", "start").stderr
    assert "Imported 19 jobs" in said
    assert ("Held: 8-9" in said) == IS_ROOT
    lost = lab.until_state(18, "Failed")
    assert "its result is unknown" in lost["detail"]
    assert lab.job(8)["state"] == ("Hold" if IS_ROOT else "Queued")
    lab.run("gcancel", "8")
    assert "Imported" not in lab.run("gflowd", "restart").stderr
    assert lab.job(8)["state"] == "Cancelled"
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


@pytest.mark.parametrize(("setting", "allowed"), [("", [1]), ("gpus = [0]", [0]), ('gpus = "all"', None)])
def test_a_configured_set_of_gpus_beats_the_saved_one(lab, setting, allowed):
    save(lab.state, {"allowed_gpu_indices": [1]})
    assert lab.start(f"[daemon]\n{setting}").get("/info")["allowed_gpu_indices"] == allowed


def test_waiting_jobs_run(lab):
    (lab.work / "job.sh").write_text("echo script\n")
    here = {"run_dir": str(lab.work)}
    first = job(1, "Queued", command="echo '{a}'", parameters={"a": "one"}, **here)
    save(lab.state, split(first, job(2, "Queued", script=str(lab.work / "job.sh"), depends_on=1, **here)))
    lab.start()
    if IS_ROOT:
        lab.run("gjob", "release", "1-2")
    assert (lab.output(1), lab.output(2)) == ("one\n", "script\n")


@pytest.mark.parametrize("other_sign", ["logs/daemon.log", "imported"])  # the first release left no mark
def test_jobs_are_not_imported_again_when_the_database_is_removed(lab, other_sign):
    save(lab.state, split(job(1, "Queued", command="true", run_dir=str(lab.work))))
    assert list(lab.start().states()) == [1]
    lab.run("gflowd", "stop")
    for name in ("gflow.db", other_sign):
        (lab.state / name).unlink()
    assert "not imported again" in lab.run("gflowd", "start").stderr
    assert lab.states() == {}
    lab.run("gflowd", "stop")
    assert "would run twice" in lab.refused("gflowd", "import", lab.state)
    (lab.state / "imported").unlink()
    assert "Imported 1 job" in lab.out("gflowd", "import", lab.state)


@pytest.mark.parametrize(("data", "cause"), [(b"\x88\xa7version\x04", "cut short"), (b"\x91\x05", "version 5")])
def test_a_bad_file_stops_every_start(lab, data, cause):
    path = place(lab, "0.4.18")
    path.write_bytes(data)
    for _ in range(2):
        error = lab.run("gflowd", "start", code=1).stderr.splitlines()[-1]
        assert str(path) in error
        assert cause in error
        assert not list(lab.state.glob("gflow.db*"))
    path.unlink()
    assert lab.start().get("/jobs") == []


def test_an_import_keeps_what_was_set_before_it(queue):
    save(old := queue.root / "old", split(job(1, "Finished")) | {"allowed_gpu_indices": [1]})
    queue.run("gctl", "token", "create", "--label", "laptop")
    queue.run("gctl", "gpu", "drain", 1, "--reason", "a loud fan")
    queue.run("gctl", "quota", "set", "--user", "u7", "--max-running-gpus", 1)
    queue.run("gflowd", "stop")
    queue.run("gflowd", "import", old)
    queue.run("gflowd", "start")
    assert queue.get("/info")["allowed_gpu_indices"] == [1]
    assert "laptop" in queue.out("gctl", "token", "list")
    assert "a loud fan" in queue.out("ginfo")
    assert "u7" in queue.out("gctl", "quota", "list")


def test_by_hand(lab):
    old = lab.root / "old"
    shutil.copytree(SAMPLES / "0.4.18", old)
    (old / "logs").mkdir()
    (old / "logs" / "2.log").write_text("warm\n")
    report = lab.out("gflowd", "import", "--dry-run", old)
    for line in ("MessagePack, version 4", "Jobs: 19 (", "9 Finished", "Reservations: 2", "Quota overrides: 4"):
        assert line in report
    assert not lab.state.exists()
    lab.start(gpus=8)
    assert "gflowd stop" in lab.refused("gflowd", "import", old)
    lab.run("gflowd", "stop")
    assert "Imported 19 jobs and 1 log" in lab.out("gflowd", "import", old / "state.msgpack")
    assert "already has jobs" in lab.refused("gflowd", "import", old)
    assert lab.start(gpus=8).out("gjob", "log", "2") == "warm\n"


def test_a_pid_that_is_now_another_process_is_left_alone(lab):
    bystander = lab.spawn("sleep", "600", start_new_session=True, env={"GFLOW_ARRAY_TASK_ID": "0"})
    save(lab.state, split(job(1, "Running", time_limit=[1, 0], started_at=[1, 0])))
    save(lab.state / "runners", {"job_id": 1, "pid": bystander.pid, "start_time": 1}, "1.json")
    assert "unknown" in lab.start().until_state(1, "Failed")["detail"]
    assert bystander.poll() is None
    bystander.kill()
    bystander.communicate()


class Old:
    """The real gflow, on the lab's directories and port."""

    def __init__(self, lab, executor):
        if executor == "tmux" and not shutil.which("tmux"):
            pytest.skip("tmux is not installed")
        self.lab, self.nvml = lab, Nvml(lab.root / "nvml", gpus=5)
        lab.env = {name: value for name, value in lab.env.items() if not name.lower().endswith("_proxy")}
        lab.env |= self.nvml.env
        self.env = {"PATH": f"{stock_bin()}:{os.environ['PATH']}"}
        # Its tmux jobs report with gcancel, from a login shell, whose PATH /etc/profile may have reset.
        Path(lab.env["HOME"], ".profile").write_text(f"export PATH={shlex.quote(self.env['PATH'])}\n")
        daemon = '[daemon]\nhost = "127.0.0.1"\ngpu_poll_interval_secs = 1\n'
        self.toml = f"{daemon}[limits]\nkill_grace_secs = 1\n"
        lab.configure(f'{daemon}[executor]\ntype = "{executor}"\n')
        self.daemon = lab.spawn(stock_bin() / "gflowd", env=self.env, stdout=subprocess.DEVNULL, stderr=None)
        until(self._answers, "gflow to answer")

    def _answers(self):
        with suppress(ConnectionError):
            return self.lab.get("/health")

    def start_jobs(self, *prologues):
        """Each has a GPU, and exits with the code that `end` gives it. Returns their pids by id."""
        lab, ids = self.lab, range(1, len(prologues) + 1)
        for n, prologue in zip(ids, prologues, strict=True):
            wait = f"while [ ! -s end-{n} ]; do sleep 0.05; done; echo over; exit $(cat end-{n})"
            (lab.work / f"{n}.sh").write_text(f"{prologue}\necho $$ > pid-{n}\n{wait}\n")
        lab.http("POST", "/jobs/batch", [self._job(n) for n in ids])
        paths = {n: lab.work / f"pid-{n}" for n in ids}
        until(lambda: all(path.exists() and path.read_text() for path in paths.values()), "gflow's jobs to start")
        return {n: int(path.read_text()) for n, path in paths.items()}

    def _job(self, n):
        return {"script": str(self.lab.work / f"{n}.sh"), "gpus": 1, "run_dir": str(self.lab.work), "run_name": "a.b"}

    def end(self, job_id, code):
        (self.lab.work / f"end-{job_id}").write_text(str(code))

    def hand_over(self):
        self.daemon.send_signal(signal.SIGUSR2)
        self.daemon.wait(30)


def ancestors(pid):
    return [parent.pid for parent in psutil.Process(pid).parents()]


@pytest.mark.parametrize("executor", ["process", "tmux"])
def test_running_jobs_are_seen_to_their_end(lab, executor):
    old = Old(lab, executor)
    pids = old.start_jobs("", "", "", "trap '' TERM", "")
    succeeds, fails, unheard, cancelled, too_slow = pids
    gpus = {job_id: lab.job(job_id)["gpu_ids"] for job_id in pids}
    wrapper = ancestors(pids[unheard])[0]
    old.hand_over()
    old.end(unheard, 0)
    until(lambda: not is_alive(pids[unheard]) and not is_alive(wrapper), "a job to end with no daemon there")
    old.nvml.gpu(gpus[succeeds][0], compute={pids[succeeds]: 100})

    lab.start(old.toml, gpus=None)
    ended = lab.ended(unheard)
    if executor == "process":
        assert (ended["state"], ended["exit_code"]) == ("Finished", 0)
    else:
        assert ended["state"] == "Failed"
        assert "its result is unknown" in ended["detail"]
    lab.kill_daemon()
    lab.start(old.toml, gpus=None)
    assert {each["id"]: each["gpu_ids"] for each in lab.get("/jobs?state=Running")} == {
        job_id: gpus[job_id] for job_id in pids if job_id != unheard
    }
    assert "unmanaged" not in json.dumps(lab.get("/info"))
    assert lab.ended(lab.submit("--gpus", "1", "true"))["gpu_ids"] == gpus[unheard]
    needs_all = lab.submit("--gpus", "5", "true")

    lab.run("gcancel", cancelled)
    lab.run("gjob", "update", too_slow, "--time", "00:00:01")
    old.end(fails, 3)
    assert lab.until_state(fails, "Failed")["exit_code"] == (3 if executor == "process" else None)
    for job_id, state in ((cancelled, "Cancelled"), (too_slow, "Timeout")):
        lab.until_state(job_id, state)
        assert not is_alive(pids[job_id])
    assert lab.job(needs_all)["state"] == "Queued"
    old.nvml.gpu(gpus[succeeds][0], compute={})
    old.end(succeeds, 0)
    lab.until_state(succeeds, "Finished")
    lab.until_state(needs_all, "Finished")
    until(lambda: "over" in lab.out("gjob", "log", succeeds), "the job's last line")
    if executor == "tmux":
        lab.run("tmux", "has-session", "-t", f"=gjob-{succeeds}-a_b")


def test_nothing_is_imported_while_gflow_runs(lab):
    old = Old(lab, "process")
    pids = old.start_jobs("sleep 600 & echo $! > left")
    advice = f"kill -USR2 {old.daemon.pid}"
    assert advice in lab.refused("gflowd", "import", lab.state)
    assert advice in lab.out("gflowd", "import", "--dry-run", lab.state)
    other_port = {"GFLOW_DAEMON__PORT": str(free_port())}
    assert advice in lab.refused("gflowd", "start", env=other_port)
    assert not list(lab.state.glob("gflow.db*"))

    old.hand_over()
    lab.env["XDG_DATA_HOME"] = str(lab.root / "elsewhere")
    assert "Still under gflow's runners: 1" in lab.out("gflowd", "import", lab.state)
    lab.start(old.toml, gpus=None)
    assert is_alive(pids[1])
    old.end(1, 0)
    lab.until_state(1, "Finished")
    assert not is_alive(int((lab.work / "left").read_text()))
    assert lab.out("gjob", "log", "1").endswith("over\n")
