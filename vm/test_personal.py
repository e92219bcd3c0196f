"""The daemon of an ordinary account, at a logout and a reboot."""

import json

from vm.programs import SAVES_A_CHECKPOINT, USES_SHARED_MEMORY

LOGS = "/home/u1/.local/share/gflow/logs"


def test_a_submission_says_when_a_logout_would_end_its_job(guest):
    assert "Warning" not in guest.ssh("u1", "gflowd start; gbatch true; gflowd stop")
    said = guest.ssh("u1", "gflowd service install; gbatch true")
    assert "Warning: gflowd and its jobs end at the last logout of u1; run loginctl enable-linger" in said
    guest.run("loginctl enable-linger u1")
    assert "Warning" not in guest.ssh("u1", "gflowd start; gbatch true; gflowd service uninstall")

    guest.run("echo KillUserProcesses=yes >> /etc/systemd/logind.conf; systemctl restart systemd-logind")
    said = guest.ssh("u1", "gflowd start; gbatch true")
    assert "KillUserProcesses=yes; run loginctl enable-linger, then gflowd service install" in said
    guest.until("! pgrep -f 'gflow[.]daemon'")


def test_jobs_of_a_daemon_from_a_shell_outlast_a_logout_and_are_interrupted_by_a_reboot(guest):
    guest.write("/usr/local/bin/load", USES_SHARED_MEMORY)
    guest.write("/usr/local/bin/train", SAVES_A_CHECKPOINT)
    guest.ssh("u1", "gbatch load; gbatch -g2 train 1; gbatch -g2 --requeue train 1; gbatch -g1 echo later")
    guest.until(f"grep -qs ready {LOGS}/1.log && grep -qs training {LOGS}/2.log && grep -qs training {LOGS}/3.log")
    guest.until_logged_out("nobody")  # u1's session stays, in the state `closing`
    guest.run("touch /tmp/go")
    guest.until_state(1, "Finished")
    assert guest.reboot() < 80
    guest.ssh("u1", "gflowd start; gjob wait 3-4")
    job = guest.get("/jobs/2")
    assert (job["state"], job["exit_code"]) == ("Failed", 0), json.dumps(job)
    assert job["detail"] == "it was interrupted by a shutdown of the machine"
    assert guest.run(f"cat {LOGS}/3.log {LOGS}/4.log") == "training\nTERM\nsaved\nresumed\nlater\n"


def test_a_system_unit_of_an_ordinary_account(guest):
    """Its jobs get no scope, so they are ended last of all, by the TERM that goes to every process."""
    guest.write("/usr/local/bin/train", SAVES_A_CHECKPOINT)
    assert "now lingers" in guest.ssh("admin", "sudo gflowd service install --system --user u1")
    assert "systemd system service" in guest.ssh("admin", "sudo gflowd restart")
    assert "an administrator starts" in guest.ssh("u1", "gbatch train 1; gflowd restart", 1)
    guest.until(f"grep -qs training {LOGS}/1.log")
    assert guest.reboot() < 80
    assert guest.until_state(1, "Failed")["detail"] == "it was interrupted by a shutdown of the machine"
    assert guest.run(f"cat {LOGS}/1.log") == "training\nTERM\nsaved\n"
