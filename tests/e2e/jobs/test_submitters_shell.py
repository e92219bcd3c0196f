"""A job runs as it would in the shell that submitted it."""

import os
import resource
import signal

from tests.support.lab import until

PRINTS = ("python", "-c", 'import time; print("loss 0.5"); time.sleep(600)')


def test_what_python_prints_is_in_the_log_at_once_unless_the_submitter_chose(queue):
    queue.until_logged(queue.submit(*PRINTS), "loss 0.5")
    assert queue.output(queue.submit('echo "[$PYTHONUNBUFFERED]"', env={"PYTHONUNBUFFERED": ""})) == "[]\n"


def test_job_gets_its_submitters_soft_limits_within_the_daemons_hard_ones(lab):
    lab.env["GFLOW_RESOURCES__GPUS"] = "0"
    lab.run("bash", "-c", "ulimit -n 2000; ulimit -Ss 8192; gflowd start")
    show = "ulimit -Ss; ulimit -Sn; ulimit -Sc; ulimit -Sl"
    for job, (files, granted) in enumerate(((1500, 1500), (4096, 2000)), 1):
        lab.run("bash", "-c", f"ulimit -Ss 65536 -Sn {files} -Sc 7 -Sl 32; gbatch '{show}'")
        assert lab.output(job).split() == ["65536", str(granted), "7", "32"]
    status, reply = lab.http("POST", "/jobs", {"command": "true", "resource_limits": {"nice": 40}})
    assert (status, reply["error"].partition(";")[0]) == (400, "Unknown resource limit 'nice'")
    assert resource.prlimit(lab.pid, resource.RLIMIT_STACK)[0] == 8 << 20


def test_job_has_no_signal_blocked_or_ignored_whatever_the_daemon_had(lab):
    lab.run("bash", "-c", "trap '' HUP QUIT USR1; gflowd start")
    masks = lab.output(lab.submit("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status")).split()[1::2]
    assert [int(mask, 16) & (1 << 31) - 1 for mask in masks] == [0, 0]


def test_what_went_with_the_session_does_not_break_the_job(server):
    server.start()
    gone = {
        "TMPDIR": str(server.home("owner") / "session" / "tmp"),
        "XDG_RUNTIME_DIR": "/run/user/61001",
        "SSH_AUTH_SOCK": "/tmp/ssh-gone/agent.1",
        "DBUS_SESSION_BUS_ADDRESS": "unix:path=/run/user/61001/bus",
        "XAUTHORITY": "/etc/passwd",
    }
    script = 'mktemp; mktemp -p "$XDG_RUNTIME_DIR"; echo "[$SSH_AUTH_SOCK$DBUS_SESSION_BUS_ADDRESS]$XAUTHORITY"'
    temporary, runtime, rest = server.output(server.submit(script, user="owner", env=gone)).split()
    assert (os.path.dirname(temporary), os.stat(gone["TMPDIR"]).st_uid, rest) == (
        gone["TMPDIR"],
        61001,
        "[]/etc/passwd",
    )
    assert runtime.startswith("/tmp/gflow-")
    assert not os.path.exists(os.path.dirname(runtime))


def test_only_systemd_can_interrupt_a_job_by_signalling_its_shepherd(queue):
    script = 'trap "exit 0" TERM; echo $PPID; until [ -e go ]; do sleep 0.02; done'
    spared, stopped = queue.submit(script), queue.submit(script)
    shepherds = [int(queue.until_logged(job, "\n")) for job in (spared, stopped)]
    for number in (signal.SIGTERM, signal.SIGURG):
        os.kill(shepherds[0], number)
    queue.run("bash", "-c", f"printf systemd > /proc/$$/comm; kill -URG {shepherds[1]}; gjob wait {stopped}; true")
    job = queue.ended(stopped)
    assert (job["state"], job["exit_code"], job["detail"][:29]) == ("Failed", 0, "it was interrupted by systemd")
    (queue.work / "go").touch()
    until(lambda: queue.job(spared)["state"] == "Finished", "the other job to finish")
