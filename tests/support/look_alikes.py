"""A lab whose PATH begins with the Slurm look-alikes, ahead of any real Slurm."""

from tests.support.lab import Lab, until

WAIT = 'while [ ! -e "unblock-$GFLOW_JOB_ID" ]; do sleep 0.05; done'
SETTINGS = """
[resources]
cpus = 8
memory = "16G"
[limits]
kill_grace_secs = 1
[projects]
known_projects = ["vision"]
"""


class SlurmLab(Lab):
    def __init__(self, root):
        super().__init__(root)
        self.bin = self.root / "look-alikes"
        self.run("gflow", "slurm", "install", self.bin)
        self.env = {name: value for name, value in self.env.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))}
        self.env["PATH"] = f"{self.bin}:{self.env['PATH']}"
        self.env.pop("OMP_NUM_THREADS", None)

    def sbatch(self, *options, script=None, **settings):
        """The job's id. `script` is what follows the first line."""
        text = None if script is None else f"#!/bin/bash\n{script}\n"
        return int(self.out("sbatch", "--parsable", *options, input=text, **settings))

    def printed(self, job_id):
        path = self.work / f"slurm-{job_id}.out"
        return path.read_text() if path.exists() else ""

    def until_printed(self, job_id, text, times=1):
        until(lambda: self.printed(job_id).count(text) >= times, f"{text!r} from job {job_id}")

    def result(self, *options, script, **settings):
        """What a job prints, which must succeed."""
        job_id = self.sbatch(*options, script=script, **settings)
        job = self.ended(job_id)
        assert job["state"] == "Finished", (job["detail"], self.printed(job_id))
        return self.printed(job_id)

    def lines(self, *command, **settings):
        return self.out(*command, **settings).splitlines()

    def clear(self):
        if live := self.get("/jobs?state=PD,H,R"):
            self.http("POST", "/jobs/cancel", {"ids": ",".join(str(job["id"]) for job in live)})
            until(lambda: not self.get("/jobs?state=PD,H,R"), "the queue to empty")


def variables_in(text, prefix="SLURM_"):
    return dict(line.split("=", 1) for line in text.splitlines() if line.startswith(prefix))
