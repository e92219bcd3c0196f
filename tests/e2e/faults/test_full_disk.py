"""One account's use of the state directory's disk costs the others nothing."""

import subprocess

import pytest

from tests.support.lab import until
from tests.support.server import Server

FILL = "mkdir -p /var/lib/junk; while true; do cat /dev/zero >>/var/lib/junk/zeros 2>/dev/null; sleep 0.01; done"


@pytest.fixture
def small(tmp_path):
    """A server whose state directory is on an ext4 of 128 MiB, with nothing kept for root."""
    subprocess.run(["/sbin/mkfs.ext4", "-q", "-m0", tmp_path / "disk", "128M"], check=True, capture_output=True)
    server = Server([("mount", "-o", "loop", tmp_path / "disk", "/var/lib"), ("chmod", "1777", "/var/lib")])
    server.state = server.from_outside("/var/lib/gflow")
    yield server.start()
    server.close()


@pytest.mark.parametrize("flood", ["yes", "yes >>$GFLOW_METRICS"])
def test_a_flood_into_the_state_directory_is_bounded_and_fails_nobody_else(small, flood):
    culprit = small.submit("--array", "1-2", flood, user="other")
    theirs = small.submit("--array", "1-40", "seq 2000", user="owner")
    assert {small.output(job) for job in range(theirs, theirs + 40)} == {"".join(f"{n + 1}\n" for n in range(2000))}
    small.run("gcancel", f"sweep:{culprit}", user="other")
    assert [small.ended(job)["state"] for job in (culprit, culprit + 1)] == ["Cancelled"] * 2


def test_on_a_full_disk_jobs_run_on_new_ones_wait_and_the_culprit_can_be_stopped(small):
    old = small.submit("true", user="owner")
    script = "until [ -e go ]; do sleep 0.02; done; seq 9000 && touch printed; until [ -e end ]; do sleep 0.02; done"
    running = small.submit(script, user="owner")
    culprit = small.submit(f"trap 'echo heard' USR1; {FILL}", user="other")
    until(lambda: "the disk of /var/lib/gflow is full (0 MiB" in small.out("ginfo"), "ginfo to name the disk")
    waiting = small.submit("--array", "1-200", "echo ran", user="owner")
    assert "the disk of /var/lib/gflow is full" in small.out("gjob", "why", waiting)
    assert "disk is full" in small.refused("gbatch", "--array", "1-50000", "true", user="owner")
    (small.home("owner") / "go").touch()
    until((small.home("owner") / "printed").exists, "the running job to print")
    small.run("gjob", "signal", culprit, "USR1", user="other")
    small.run("gctl", "prune", "--older-than", "0s")
    assert small.http("GET", f"/jobs/{old}")[0] == 404
    small.run("gcancel", f"{culprit},{waiting + 1}-{waiting + 199}")
    assert (small.ended(culprit)["state"], small.job(waiting)["state"]) == ("Cancelled", "Queued")

    small.run("rm", "-r", "/var/lib/junk")
    assert small.output(waiting) == "ran\n"
    (small.home("owner") / "end").touch()
    assert small.output(running) == "".join(f"{n + 1}\n" for n in range(9000))
