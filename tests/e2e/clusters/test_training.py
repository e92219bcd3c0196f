"""What training needs of a cluster: its own workers or one task for each GPU, metrics, causes, and resuming."""

import sys

import pytest

from tests.support.clusters import cluster_table, send, slurm_id
from tests.support.lab import until
from tests.support.slurm import NODES, Slurm

SAVES_ON_TERM = """
import os, signal, sys, time, gflow
step = int(os.environ["GFLOW_RESTARTS"])
def save(*_):
    time.sleep(0.5)
    print("saved", step)
    sys.exit(3)
signal.signal(signal.SIGTERM, save)
gflow.log(step=step, loss=9 - step)
print("running", step)
while step < 3:
    time.sleep(0.05)
"""


def curves(lab, job_id):
    return lab.get(f"/jobs/metrics?ids={job_id}")[0]["curves"]


def test_on_one_node_the_command_is_no_task_and_on_several_each_gpu_can_have_one(lab, slurm):
    lab.start(cluster_table(lab, slurm))
    read_by_lightning = 'echo "${SLURM_NTASKS-none} ${SLURM_NTASKS_PER_NODE-none} ${SLURM_PROCID-none}"'
    here, there = lab.submit("--gpus", 2, read_by_lightning), send(lab, "--gpus", 2, read_by_lightning)
    step = send(lab, "--gpus", 2, "--cpus", 2, "srun sh -c 'echo $CUDA_VISIBLE_DEVICES' | tr 23 01")
    task = "$SLURM_PROCID/$SLURM_NTASKS $SLURM_NTASKS_PER_NODE $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"
    wide = send(lab, "--nodes", 2, "--gpus", 8, "--cpus", 16, "--task-per-gpu", f"srun sh -c 'echo {task}' | sort")
    assert lab.output(here) == lab.output(there) == "none none none\n"
    assert lab.output(step) == "0,1\n"
    assert lab.output(wide).splitlines() == [f"{rank}/8 4 {rank % 4} 0,1,2,3 2" for rank in range(8)]
    for options in (("--gpus", 2), ("--nodes", 2), ("--nodes", 2, "--gpus", 3)):
        assert "share evenly" in lab.refused("gbatch", "--cluster", "hpc", "--task-per-gpu", *options, "true")
    edited = send(lab, "--hold", "--nodes", 2, "--gpus", 2, "--task-per-gpu", "true")
    lab.run("gjob", "update", edited, "--gpus", 3)
    lab.run("gjob", "release", edited)
    assert "share evenly" in lab.until_state(edited, "Failed")["detail"]


@pytest.mark.parametrize("files", ["shared", "copied"])
def test_metrics_and_the_cause_come_back_also_through_a_restart(lab, slurm, files):
    paths = {"/elsewhere": "/elsewhere"} if files == "copied" else {}
    lab.start('limits.max_log_size = "1M"\n' + cluster_table(lab, slurm, paths=paths))
    (lab.work / "errors").write_text("acc=0\nCUDA out of memory.\n")
    report = "echo '{\"loss\": %d}' >>$GFLOW_METRICS; echo acc=%d >&2"
    fails = f"seq 400000; srun {sys.executable} -c 'import flash_attn'"
    command = f"{report % (2, 1)}; until [ -e go ]; do sleep 0.05; done; {report % (1, 2)}; {fails}"
    job_id = send(lab, "--metric", "acc", "--error", "errors", command)
    until(lambda: curves(lab, job_id).keys() == {"loss", "acc"}, "both metrics")
    lab.kill_daemon()
    (lab.work / "go").touch()
    lab.run("gflowd", "start")
    assert lab.until_state(job_id, "Failed")["cause"]["summary"] == "No module named 'flash_attn'"
    assert curves(lab, job_id) == {"loss": [[1, 2], [2, 1]], "acc": [[1, 1], [2, 2]]}
    assert ("were dropped" in lab.log(job_id), lab.log(job_id)[-7:]) == (True, "400000\n")
    until(lambda: not list((lab.state / "runs" / "clusters").iterdir()), "the copies to be removed")


def test_a_resumable_job_saves_and_goes_on_after_a_time_limit_and_preemptions(lab):
    urgent = f"PartitionName=urgent Nodes={','.join(NODES)} PriorityTier=2"
    with Slurm(f"PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n{urgent}") as slurm:
        lab.start(cluster_table(lab, slurm))
        (lab.work / "train.py").write_text(SAVES_ON_TERM)
        in_a_shell = f"[ $GFLOW_RESTARTS = 1 ] || how=srun; $how {sys.executable} train.py; exit"
        job_id = send(lab, "--resumable", in_a_shell)

        def preempt():
            slurm.run("sbatch", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")

        lab.until_logged(job_id, "running 0")
        slurm.run("scancel", "--batch", "--signal=28", slurm_id(lab, job_id))  # as Slurm does before its limit
        lab.until_logged(job_id, "running 1")
        lab.until_state(plain := send(lab, "sleep 600"), "Running")
        preempt()
        assert "Slurm preempted it" in lab.until_state(plain, "Failed")["detail"]
        lab.until_logged(job_id, "running 2")
        slurm.run("scontrol", "update", "PartitionName=gpu", "GraceTime=60")
        preempt()
        own = [line for line in lab.output(job_id).splitlines() if line.startswith(("running", "saved"))]
        assert own == ["running 0", "saved 0", "running 1", "saved 1", "running 2", "saved 2", "running 3"]
        assert curves(lab, job_id) == {"loss": [[0, 9], [1, 8], [2, 7], [3, 6]]}
