"""Refusals that pass, and logins that are refused."""

from contextlib import closing

import pytest

from tests.support.clusters import cluster_table, fault, send, shim, slurm_id
from tests.support.lab import until
from tests.support.receivers import MailServer, Receiver
from tests.support.server import UIDS
from tests.support.slurm import Slurm
from tests.support.sshd import HOST, Sshd

ONCE = 'echo "$GFLOW_JOB_ID" >>ran'
POLICY = "Batch job submission failed: Job violates accounting/QOS policy (job submit limit, user's size and/or time)"


def until_why(lab, job_id, words, **who):
    until(lambda: words in lab.out("gjob", "why", job_id, **who), f"{words!r} as the reason of job {job_id}")


def test_a_sweep_waits_out_a_drained_partition_and_a_full_queue_and_auto_jobs_start_here(lab):
    with Slurm("MaxJobCount=4") as slurm:
        lab.start(cluster_table(lab, slurm), gpus=1)
        slurm.run("scontrol", "update", "PartitionName=gpu", "State=DRAIN")
        here = lab.blocker("--gpus", 1)
        first, anywhere = send(lab, "--array", "0-5", ONCE), lab.submit("--cluster", "auto", "--gpus", 1, ONCE)
        until_why(lab, first + 5, "does not take it for now (Required partition not available (inactive or drain))")
        until(lambda: "Cluster hpc takes no jobs of u1 for now: Required partition" in lab.out("ginfo"))
        lab.unblock(here)
        assert (lab.output(anywhere), lab.job(anywhere)["remote"]) == ("", None)

        slurm.run("scontrol", "update", "PartitionName=gpu", "State=UP")
        until_why(lab, first + 5, "does not take it for now (Slurm temporarily unable to accept job)")
        lab.output(first)
        slurm.stop_controller()
        configuration = slurm.root / "slurm.conf"
        configuration.write_text(configuration.read_text().replace("MaxJobCount=4", ""))
        slurm.start_controller()
        lab.run("gjob", "wait", f"{first}-{first + 5}")
        assert sorted(map(int, (lab.work / "ran").read_text().split())) == list(range(first, anywhere + 1))
        assert lab.get("/info")["clusters"][0]["paused"] == {}


def test_only_the_refusals_that_pass_are_waited_out(lab, slurm):
    lab.start(cluster_table(lab, slurm, poll_interval_secs=0.1))

    def refuse(*lines):
        shim(lab, "sbatch", "".join(f'echo "sbatch: error: {line}" >&2\n' for line in lines) + "exit 1")

    job_id = send(lab, "--hold", ONCE)
    for lines in (
        ["Batch job submission failed: System submissions disabled"],
        ["Batch job submission failed: Rate limit exceeded, please retry momentarily"],
        ["Batch job submission failed: MaxJobCount limit reached"],
        ["QOSMaxSubmitJobPerUserLimit", POLICY],
        ["AssocGrpSubmitJobsLimit", POLICY],
    ):
        refuse(*lines)
        lab.run("gjob", "release", job_id, code=None)
        until_why(lab, job_id, lines[0].rpartition(": ")[2])
    refuse("QOSMaxWallDurationPerJobLimit", POLICY)
    assert "QOSMaxWallDurationPerJobLimit" in lab.until_state(job_id, "Failed")["detail"]


@pytest.mark.parametrize("daemon", ["root", "owner"])
def test_a_refused_login_is_tried_once_and_again_only_when_asked(server, daemon):
    with Slurm(inside=server.inside) as slurm, Sshd({"LANG": "C"}, server.inside) as sshd, closing(Receiver()) as hook:
        webhook = f'[notifications]\nenabled = true\n[[notifications.webhooks]]\nurl = "{hook.url}"\n'
        server.configure(webhook + cluster_table(server, slurm, sshd, poll_interval_secs=0.1, max_jobs=1))
        server.run("gflowd", "start", user=daemon)
        job_id = send(server, "id -un", user="owner")
        assert "gctl cluster resume hpc" in hook.wait("cluster_problem")["warning"]["text"]
        until_why(server, job_id, "owner cannot log in: ", user="owner")
        if daemon == "root":
            sshd.admit("other", UIDS["other"])
            assert server.output(send(server, "id -un", user="other")) == "other\n"
        else:
            assert "Permission denied" in fault(server)
        for command in (("ginfo",), ("gjob", "log", job_id), ("gbatch", "--cluster", "hpc", "true")):
            server.run(*command, user="owner", code=None)
        assert sshd.refusals() == 1
        assert "Permission denied" in server.out("gctl", "cluster", "resume", "hpc", user="owner", code=1)
        sshd.admit("owner", UIDS["owner"])
        server.run("gctl", "cluster", "resume", "hpc", user="owner")
        assert server.out("gjob", "log", job_id, "--follow", user="owner") == "owner\n"
        assert (sshd.refusals(), len(hook.bodies("cluster_problem"))) == (2, 1)


def test_the_owner_s_own_connection_is_used_for_as_long_as_it_lasts(lab, slurm):
    with Sshd({"HOME": lab.root / "home"}) as sshd, closing(MailServer()) as mail:
        key = next(path for path in sshd.root.glob("*.pub") if path.stem != "host").with_suffix("")
        second_factor = key.rename(lab.root / "key")  # which only a person can give
        with open(sshd.client_config, "a") as configuration:
            configuration.write(f"  ControlPath {sshd.root}/own\n")
        ssh = ("ssh", "-F", sshd.client_config, "-i", second_factor)
        smtp = f'[[notifications.emails]]\nsmtp_url = "smtp://127.0.0.1:{mail.port}"\nfrom = "queue@example.org"\n'
        lab.start(f"notifications.enabled = true\n{smtp}{cluster_table(lab, slurm, sshd, poll_interval_secs=0.1)}")
        job_id = send(lab, "--notify-email", "u1@example.org", "echo begun; until [ -e go ]; do sleep 0.05; done")
        assert "cannot log in" in mail.wait("u1@example.org", "Cluster problem").text
        with lab.spawn(*ssh, "-MN", HOST):
            lab.until_logged(job_id, "begun")
            lab.run(*ssh, "-Oexit", HOST)
        until(lambda: "cannot log in" in lab.out("gjob", "why", job_id) + lab.out("ginfo"), "the refusal")
        (lab.work / "go").touch()
        until(lambda: slurm.states()[slurm_id(lab, job_id)] == "COMPLETED")
        with lab.spawn(*ssh, "-MN", HOST):
            lab.output(job_id)
            lab.run(*ssh, "-Oexit", HOST)
        assert sshd.refusals() <= 2  # the second, if the connection ended just as it was being used
