"""The wall time of each Slurm look-alike, beside that of gbatch."""

from statistics import median

from bench.figures import duration, print_table, ratio, verdict
from bench.queues import Ours, busy

_TARGET_RATIO = 1.1  # the same, within what one run can tell
_WARM_UP = 3  # also compiles the byte code
_IN_A_JOB = ("GFLOW_JOB_ID=1", "GFLOW_RUN=bench")
_COMMANDS = (
    ("sbatch", "--gpus=1", "job.sh"),
    ("srun", "true"),
    ("squeue", "-j", "1"),
    ("sacct", "-j", "1"),
    ("scancel", "999999"),
    ("sinfo",),
    ("scontrol", "show", "job", "1"),
    ("sacctmgr",),
    ("sshare",),
)


def run(quick: bool) -> None:
    with busy(Ours) as queue:
        lab = queue.lab
        lab.run("gflow", "slurm", "install", "bin")
        (lab.work / "job.sh").write_text("#!/bin/sh\n#SBATCH --time=5 --job-name='a job'\ntrue\n")
        lab.env |= dict(pair.split("=") for pair in _IN_A_JOB)  # so that srun starts its task, and does not queue
        commands = {"gbatch --gpus 1 true": (*queue.submit, "true")}
        commands |= {" ".join(words): (str(lab.work / "bin" / words[0]), *words[1:]) for words in _COMMANDS}
        rounds = [
            [queue.time(*command) for command in commands.values()] for _ in range(_WARM_UP + (10 if quick else 40))
        ][_WARM_UP:]
    base, *_ = medians = [median(samples) for samples in zip(*rounds, strict=True)]
    print_table(
        ["Command", "Median", "Median / gbatch", "Target"],
        [
            [
                f"`{name}`",
                duration(secs),
                ratio(secs, base),
                verdict(f"at most {_TARGET_RATIO}x", secs <= _TARGET_RATIO * base) if at else "",
            ]
            for at, (name, secs) in enumerate(zip(commands, medians, strict=True))
        ],
    )
    print(f"\n{len(rounds)} runs of each, in turns. srun is timed inside a job, up to the end of its task.")
