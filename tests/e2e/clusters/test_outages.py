"""The daemon, the controller and sbatch fail at awkward moments."""

import os

import pytest

from tests.support.clusters import cluster_table, fault, send, shim, slurm_id
from tests.support.lab import is_alive, until
from tests.support.slurm import Slurm

ONCE = 'echo "$GFLOW_JOB_ID" >>ran'


def ran(lab):
    return sorted(map(int, (lab.work / "ran").read_text().split()))


def send_and_die(lab, after):
    """The daemon is killed while sbatch runs, which then goes on with `after`."""
    pid = lab.pid
    job_id = send(lab, "--hold", ONCE)
    shim(lab, "sbatch", f"rm $0; kill -KILL {pid}; {after}")
    lab.run("gjob", "release", job_id, code=None)
    until(lambda: not is_alive(pid), "the daemon to be killed")
    return job_id


def test_a_daemon_killed_around_sbatch_finds_the_job_again(lab, slurm):
    lab.start(cluster_table(lab, slurm))
    accepted = send_and_die(lab, "real; kill -KILL $$ $PPID")  # not even the cluster's files have its id
    until(lambda: slurm.submissions() == 1)
    lab.run("gflowd", "start")
    assert (lab.output(accepted), slurm_id(lab, accepted)) == ("", "1")

    slow = send_and_die(lab, f"until [ -e {lab.root}/go ]; do sleep 0.05; done; real")
    shim(lab, "squeue", f"echo >>{lab.root}/queries; real")
    (lab.root / "queries").touch()
    lab.run("gflowd", "start")
    until(lambda: len((lab.root / "queries").read_text()) >= 4, "polls that do not find it")
    (lab.root / "go").touch()
    lab.output(slow)
    assert (ran(lab), slurm.submissions()) == ([accepted, slow], 2)


def test_a_job_that_never_reached_the_cluster_is_sent_after_a_restart(lab, slurm):
    slow_shell = lab.root / "bin" / "bash"
    slow_shell.parent.mkdir()
    slow_shell.write_text(f"#!/bin/sh\ntouch {lab.root}/called; exec cat\n")
    slow_shell.chmod(0o755)
    lab.start(cluster_table(lab, slurm), env={"PATH": f"{slow_shell.parent}:{lab.env['PATH']}"})
    wanted, unwanted = send(lab, ONCE), send(lab, ONCE)
    until((lab.root / "called").exists)
    assert lab.job(wanted)["remote"] == {"cluster": "hpc", "id": None, "reason": None}
    lab.run("gcancel", unwanted)
    lab.kill_daemon()
    lab.run("gflowd", "start")
    lab.output(wanted)
    assert (ran(lab), slurm.submissions(), lab.job(unwanted)["state"]) == ([wanted], 1, "Cancelled")


@pytest.mark.parametrize("reaches_slurm", [True, False])
def test_an_sbatch_that_times_out_runs_the_job_once(lab, slurm, reaches_slurm):
    lab.start(cluster_table(lab, slurm))
    complaint = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    shim(lab, "sbatch", f"rm $0; {'real' if reaches_slurm else 'cat'} >/dev/null; echo '{complaint}' >&2; exit 1")
    job_id = send(lab, ONCE)
    lab.output(job_id)
    assert (ran(lab), slurm.submissions()) == ([job_id], 1)


def test_endings_are_known_after_slurm_has_forgotten_them(lab):
    with Slurm("MinJobAge=2") as slurm:
        table = cluster_table(lab, slurm)
        lab.start(table)
        wait = "until [ -e go ]; do sleep 0.05; done"
        good, bad = send(lab, f"{wait}; echo fine"), send(lab, f"{wait}; exit 7")
        cancelled, never = send(lab, "echo begun; sleep 600"), send(lab, "--nodes", 2, "--cpus", 16, "true")
        dropped = send(lab, wait)
        after = lab.submit("-d", good, "echo after")
        lab.until_logged(cancelled, "begun")
        slurm_id(lab, dropped)
        ids = [slurm_id(lab, job_id) for job_id in (cancelled, never)]
        lab.kill_daemon()
        slurm.run("scancel", *ids)
        (lab.work / "go").touch()

        lab.start("")  # meanwhile the cluster is missing from the configuration
        assert lab.job(cancelled)["state"] == "Running"
        assert "no longer configured" in lab.out("gjob", "why", never)
        lab.run("gcancel", dropped)
        assert "may go on there" in lab.until_state(dropped, "Cancelled")["detail"]
        lab.run("gflowd", "stop")
        until(lambda: not slurm.states(), "Slurm to forget", timeout=90)
        lab.start(table)
        assert (lab.output(good), lab.output(after)) == ("fine\n", "after\n")
        assert lab.until_state(bad, "Failed")["exit_code"] == 7
        assert lab.until_state(cancelled, "Cancelled")["signal"] == 15
        assert "Slurm has forgotten it, and it never started" in lab.until_state(never, "Failed")["detail"]


def test_while_the_controller_is_down_jobs_keep_their_state_and_local_work_goes_on(lab, slurm):
    lab.start(cluster_table(lab, slurm), gpus=1)
    kept, unwanted = lab.blocker("--cluster", "hpc"), send(lab, "echo $$ >pid; exec sleep 600")
    for job_id in (kept, unwanted):
        lab.until_state(job_id, "Running")
    here = lab.blocker("--gpus", 1)
    slurm.stop_controller()
    anywhere, later = lab.submit("--cluster", "auto", "--gpus", 1, ONCE), send(lab, ONCE)
    assert "Unable to contact slurm controller" in until(lambda: fault(lab))
    assert "Cluster hpc does not answer" in lab.out("ginfo")
    lab.run("gcancel", unwanted)
    lab.unblock(here)
    lab.output(anywhere)
    assert lab.job(anywhere)["remote"] is None
    assert "does not answer" in lab.out("gjob", "why", later)
    lab.kill_daemon()  # the cancel outlasts this too
    lab.run("gflowd", "start")
    assert [lab.job(job_id)["state"] for job_id in (kept, unwanted, later)] == ["Running", "Running", "Queued"]

    slurm.start_controller()
    lab.until_state(unwanted, "Cancelled")
    assert not is_alive(int((lab.work / "pid").read_text()))
    lab.unblock(kept)
    assert lab.output(kept) == lab.output(later) == ""
    assert (ran(lab), slurm.submissions(), fault(lab)) == ([anywhere, later], 3, None)


def test_an_unused_cluster_is_left_alone_and_a_dead_one_is_asked_ever_less(lab, slurm):
    lab.start(cluster_table(lab, slurm, poll_interval_secs=0.1))
    calls = lab.root / "calls"
    for command in ("sbatch", "squeue"):
        shim(
            lab, command, f"date +%s.%N >>{calls}; echo 'Unable to contact slurm controller (connect failure)'; exit 1"
        )
    lab.output(lab.submit("true"))
    assert not calls.exists()
    assert not os.path.exists(lab.root / "home" / ".gflow")
    job_id = send(lab, "true")
    times = until(lambda: calls.exists() and len(times := calls.read_text().split()) >= 6 and times)
    assert float(times[5]) - float(times[4]) >= 0.8
    lab.run("gcancel", job_id)
    assert lab.job(job_id)["state"] == "Cancelled"
