"""The same commands, given to a real Slurm and to the look-alikes."""

import re

from gflow.cli.slurm import cluster_info
from tests.support.lab import until
from tests.support.look_alikes import SETTINGS, variables_in
from tests.support.slurm import Slurm

SCRIPT = """#!/bin/sh
#SBATCH --job-name='my job' --nodes=1 --time=5 --signal=USR2@90 --wckey=submitit --open-mode=append
#SBATCH --mem=1GB --ntasks-per-node=2 --cpus-per-task=2 --gpus-per-node=2 --array=3 --output=%A_%a_%x_%3t.out
env > batch
srun --unbuffered --output 'task-%t' env
srun -l -n1 echo labelled > labelled
srun sh -c 'exit $((SLURM_PROCID + 2))'; echo $? > code
touch ready
sleep 600
"""
# What describes Slurm's own workings, or a task's process.
ONLY_SLURMS = (
    r"SLURM_(CONF|NODE_ALIASES|PRIO_|TASK_PID|TOPOLOGY|WORKING|SRUN|LAUNCH|STEP_LAUNCHER|DISTRIB|UMASK|UNBUFF|.*PACK)"
)
QUESTIONS = [
    ("squeue", "-S", "i"),
    ("squeue", "--noheader", "-o", "%i %t", "-t", "all", "-p", "gpu", "-S", "i"),
    ("squeue", "--format=%i|%T", "--states=all", "--noheader", "--name", "my job"),
    ("squeue", "--noheader", "--format=%i %t", "--job", "2"),
    ("squeue", "-r", "-S", "i", "-o", "%.6i %F %K %10j|%r|%l|%C|%D|%k"),
    ("squeue", "-j", "1", "-O", "Name:.8,StateCompact:4,MinMemory,tres-per-node"),
    ("squeue", "-j", "999"),
    ("scancel", "999"),
    ("scancel",),
    ("scontrol", "requeue", "999"),
    ("scontrol", "show", "hostnames", "a[08-10],b"),
]
JOB_KEYS = ("JobId", "ArrayJobId", "ArrayTaskId", "JobState", "Requeue", "Restarts", "TimeLimit", "NumCPUs", "NumTasks")


def observe(run, directory, host):
    """`run` takes a command, and runs it in the directory."""

    def plain(text):
        text = re.sub(r" +\d+:\d\d(?= +1 )", " TIME", text.replace(str(directory), "DIR"))
        return re.sub(rf"\b{re.escape(host)}$", "NODE", text, flags=re.M)

    (directory / "job.sh").write_text(SCRIPT)
    seen = {
        "submitted": run("sbatch", "-p", "gpu", "job.sh").stdout,
        "parsable": run("sbatch", "--parsable", "-p", "gpu", "-H", "-a", "1-3,7%2", "--wrap=true").stdout,
    }
    until((directory / "ready").exists, "the job", timeout=60)
    for question in QUESTIONS:
        result = run(*question)
        seen[question] = result.returncode, plain(result.stdout)
    described = dict(re.findall(r"(\w+)=(\S*)", run("scontrol", "show", "job", "1").stdout))
    seen["described"] = {key: described[key] for key in JOB_KEYS}
    seen["files"] = sorted(path.name for path in directory.iterdir())
    seen |= {name: (directory / name).read_text() for name in ("labelled", "code")}
    for name in ("batch", "task-1"):
        found = variables_in(plain((directory / name).read_text()), ("SLURM", "CUDA_VISIBLE"))
        assert found.pop("SLURM_CLUSTER_NAME")
        assert found.pop("SLURM_SUBMIT_HOST")
        seen |= {(name, key): value for key, value in found.items() if not re.match(ONLY_SLURMS, key)}
    return seen


def test_output_and_variables_are_slurms(own_node, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    with Slurm() as slurm:
        expected = observe(lambda *words: slurm.run(*words, code=None, cwd=theirs), theirs, "n1")
    own_node.env["USER"] = expected["batch", "SLURM_JOB_USER"]
    own_node.start(SETTINGS)
    found = observe(lambda *words: own_node.run(*words, code=None), own_node.work, cluster_info.node_name())
    assert not [
        (key, found.get(key), expected.get(key)) for key in found | expected if found.get(key) != expected.get(key)
    ]
