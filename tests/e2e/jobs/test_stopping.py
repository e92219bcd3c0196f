"""A job that has ended is gone."""

import os
import sys

import pytest

from tests.support.lab import is_alive, seconds, until

STUBBORN = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: print("got TERM", flush=True))
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    print("pid", os.getpid(), flush=True)
elif sys.argv[1] == "leave":
    while not os.path.exists("leave"):
        time.sleep(0.01)
    sys.exit(0)
time.sleep(600)
"""


def escaped_pid(lab, job):
    return int(until(lambda: lab.log(job).partition("pid ")[2].partition("\n")[0], "the job's pid"))


def successor(lab, pid):
    """A job that wants the same GPUs, and fails if the process is still there."""
    return lab.submit("-g2", f"! kill -0 {pid} 2>/dev/null")


def test_cancel_reaches_an_escaped_descendant_and_frees_the_gpus_only_when_it_is_gone(lab):
    lab.start("[limits]\nkill_grace_secs = 3")
    job = lab.submit("-g2", sys.executable, "-c", STUBBORN, "stay")
    following = successor(lab, escaped_pid(lab, job))
    cancel = lab.spawn("gcancel", job)
    until(lambda: lab.log(job).count("got TERM") == 2, "both processes to get TERM")
    assert (lab.job(job)["stopping"], lab.states()) == ("cancel", {job: "Running", following: "Queued"})
    assert cancel.communicate()[0] == f"Job {job} cancelled.\n"
    ended = lab.ended(job)
    assert (ended["state"], ended["reason"], ended["exit_code"], ended["signal"]) == (
        "Cancelled",
        "CancelledByUser",
        None,
        9,
    )
    assert lab.ended(following)["state"] == "Finished"
    assert "already ended" in lab.refused("gcancel", job)
    assert "Job 99 not found" in lab.refused("gcancel", 99)


def test_what_a_job_leaves_behind_is_ended_and_its_own_exit_code_counts(queue):
    job = queue.submit("-g2", "--grace", "1", sys.executable, "-c", STUBBORN, "leave")
    following = successor(queue, escaped_pid(queue, job))
    (queue.work / "leave").touch()
    assert queue.output(job).count("got TERM") == 1
    assert queue.ended(following)["state"] == "Finished"


def test_output_that_passes_through_a_background_process_is_not_cut_off(queue):
    assert queue.output(queue.submit("exec > >(sleep 0.05; cat); echo last words")) == "last words\n"


@pytest.mark.parametrize(("command", "signal"), [("sleep 600", 15), ("trap '' TERM; sleep 600", 9)])
def test_time_limit_holds_while_the_daemon_is_down(queue, command, signal):
    job = queue.submit("--time", "2s", "--grace", "1", f"echo pid $$; {command}")
    pid = escaped_pid(queue, job)
    queue.kill_daemon()
    until(lambda: not is_alive(pid), "the time limit")
    queue.run("gflowd", "start")
    ended = queue.ended(job)
    assert (ended["state"], ended["signal"], ended["detail"]) == ("Timeout", signal, "it reached its time limit of 2s")
    assert seconds(ended["finished_at"]) - seconds(ended["started_at"]) >= (2 if signal == 15 else 3)


def test_stopped_job_can_be_cancelled_and_a_cancel_is_seen_in_the_next_read(queue):
    job = queue.submit("--grace", "600", "echo pid $$; kill -STOP $$")
    escaped_pid(queue, job)
    assert queue.http("POST", f"/jobs/{job}/cancel") == (200, None)
    assert queue.ended(job)["signal"] == 15
    assert "limits.max_grace_secs" in queue.refused("gbatch", "--grace", "601", "true")


def test_jobs_without_a_gpu_run_only_so_many_at_once(lab):
    lab.start("[limits]\nmax_cpu_jobs = 3")
    lab.blocker("--array", "1-5")
    assert list(lab.states().values()) == ["Running"] * 3 + ["Queued"] * 2
    assert lab.job(4)["waiting_for"] == "cpu_slot"
    lab.unblock(2)
    lab.until_state(4, "Running")


def test_job_cancelled_while_its_environment_is_activated_never_runs(queue):
    conda = queue.work / "conda"
    conda.write_text("#!/bin/sh\necho $$ > activating\nexec sleep 600\n")
    conda.chmod(0o755)
    job = queue.submit("-c", "slow", "touch ran", env={"CONDA_EXE": str(conda)})
    pid = int(until(lambda: (queue.work / "activating").exists() and (queue.work / "activating").read_text()))
    queue.run("gcancel", job)
    assert queue.ended(job)["state"] == "Cancelled"
    assert not is_alive(pid)
    assert not (queue.work / "ran").exists()


def test_shepherd_that_takes_another_run_passes_nothing_on(queue):
    os.umask(umask := os.umask(0))
    gate = queue.blocker("-g2")
    large = "python -c \"kept = b'x' * (200 << 20)\"; echo $PPID"
    first = queue.submit("-g2", "--priority", 20, large, umask=0o067)
    # ls shows what it inherits, and 3 for the directory that it reads. The shell's own list has short-lived pipes too.
    look = "echo $PPID $(umask) $(ls /proc/self/fd); ls /proc/$PPID/fd | wc -l"
    later = [queue.http("POST", "/jobs", {"command": look, "gpus": 2})[1]["id"] for _ in range(20)]
    queue.unblock(gate)
    seen = [queue.output(job).splitlines() for job in later]
    shepherds = {int(lines[0].split()[0]) for lines in seen}
    assert len(shepherds) < len(later)
    assert {lines[0].partition(" ")[2] for lines in seen} == {f"{umask:04o} 0 1 2 3"}
    assert max(int(lines[1]) for lines in seen) < 15
    assert queue.job(first)["usage"]["peak_memory_mb"] >= 200
    assert max(queue.job(job)["usage"]["peak_memory_mb"] for job in later) < 100
    until(lambda: not any(map(is_alive, shepherds)), "idle shepherds to go")


SAVES = """
import os, signal, sys, time
asked = []
if (worker := os.fork()) == 0:  # its death would spoil the saving
    os.read(os.pipe()[0], 1)
signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1:] == ["polls"] else lambda *_: asked.append(1))
print("training")
while not (asked or (sys.argv[1:] and os.path.exists(os.environ["GFLOW_STOP_FILE"]))):
    time.sleep(0.01)
time.sleep(0.3)
if os.waitpid(worker, os.WNOHANG)[0] == 0 and len(asked) < 2:
    print("saved")
    os.kill(worker, signal.SIGKILL)
sys.exit(143)
"""
STARTS_RANKS = """
import os, signal, subprocess, sys, time
def end(*_):
    for rank in ranks:
        rank.kill()
    sys.exit(1)
signal.signal(signal.SIGTERM, end)
environment = os.environ | {"TORCHELASTIC_RUN_ID": "none"}
ranks = [subprocess.Popen(["python", "train.py"], env=environment, start_new_session=True) for _ in range(2)]
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        ("python train.py", "saved\n"),
        ("python train.py polls | tee copy; echo went on", "saved\n"),
        ("python train.py | tee copy; echo went on", "saved\n"),
        ("trap 'echo bye' EXIT; python train.py; echo went on", "saved\nbye\n"),
        ("trap 'echo bye; exit' TERM; python train.py; echo went on", "saved\nbye\n"),
        ("trap 'kill $!; echo bye; exit' TERM; python train.py & wait; echo went on", "bye\n"),
        ("sh -c 'timeout 600 python train.py; echo went on'; echo went on", "saved\n"),
    ],
)
def test_only_the_program_gets_term_and_the_script_around_it_does_not_go_on(queue, command, ending):
    (queue.work / "train.py").write_text(SAVES)
    job = queue.submit("--grace", "600", command)
    queue.until_logged(job, "training")
    queue.run("gcancel", job)
    assert queue.ended(job)["state"] == "Cancelled"
    assert queue.log(job).startswith("training\nsaved\n")
    assert queue.log(job).endswith(ending)
    until(lambda: not list((queue.state / "runs").glob("*.stop")), "the stop file to go")


def test_a_trap_does_not_keep_term_from_a_program_that_does_not_handle_it(queue):
    job = queue.submit("--grace", "600", "trap 'echo bye; exit' TERM; sh -c 'echo begun; exec sleep 600'")
    queue.until_logged(job, "begun")
    queue.run("gcancel", job)
    queue.ended(job)
    assert queue.log(job).endswith("bye\n")


def test_a_trap_runs_at_once_if_the_program_leaves_term_to_it(queue):
    (queue.work / "train.py").write_text(SAVES.replace('os.environ["GFLOW_STOP_FILE"]', '"stop"'))
    job = queue.submit("--grace", "600", "trap 'touch stop; wait' TERM; python train.py polls & wait")
    queue.until_logged(job, "training")
    queue.run("gcancel", job)
    assert (queue.ended(job)["state"], queue.log(job)) == ("Cancelled", "training\nsaved\n")


def test_a_launcher_of_ranks_is_passed_over(queue):
    (queue.work / "train.py").write_text(SAVES)
    job = queue.submit("--grace", "600", "python", "-c", STARTS_RANKS)
    until(lambda: queue.log(job).count("training") == 2, "both ranks")
    queue.run("gcancel", job)
    queue.ended(job)
    assert queue.log(job).count("saved") == 2


def test_a_job_saves_also_when_its_shepherd_is_killed(queue):
    (queue.work / "train.py").write_text(SAVES)
    job = queue.submit("--grace", "600", "echo pid $PPID; python train.py >out; echo went on >out")
    until(lambda: (queue.work / "out").exists() and (queue.work / "out").read_text(), "the training")
    os.kill(escaped_pid(queue, job), 9)
    assert queue.ended(job)["state"] == "Failed"
    assert (queue.work / "out").read_text() == "training\nsaved\n"
