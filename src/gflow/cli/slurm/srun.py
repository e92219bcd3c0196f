"""srun: start tasks in the job that it is in. Outside one it queues a job that runs it again, on these streams."""

import os
import sys

from gflow.cli.slurm import cluster_info
from gflow.cli.slurm.steps.enclosing_job import EnclosingJob
from gflow.cli.slurm.submit import job_options
from gflow.cli.slurm.submit.job_options import SRUN, Options
from gflow.model.errors import Invalid

# The rest have done their work once the job exists.
_OF_THE_STEP = ("output", "error", "input", "label", "kill-on-bad-exit", "wait", "pty", "quiet")


def _queue(options: Options, command: list[str]) -> int:
    import shlex

    from gflow.cli.grun.queued import run_in_turn
    from gflow.cli.slurm.submit.request import SlurmSubmission
    from gflow.model.text.encoding import to_wire

    client = cluster_info.connect()
    # Nobody could take over a waiting srun whose dependency has failed.
    request = SlurmSubmission(client, options | {"kill-on-invalid-dep": "yes"}, os.path.basename(command[0]))
    request.variables.setdefault("SLURM_NTASKS", "1")
    passed = [f"--{name}={options[name]}" if options[name] else f"--{name}" for name in _OF_THE_STEP if name in options]
    request.job["command"] = to_wire(shlex.join([os.path.abspath(sys.argv[0]), *passed, "--", *command]))
    environment = request.environment()
    environment.setdefault(b"PATH", os.environb.get(b"PATH", b""))  # to find the command, whatever --export says
    return run_in_turn(client, request.job, environment, "pty" in options, None if "quiet" in options else "srun")


def main(words: list[str]) -> int:
    given, command = SRUN.parse(words, stop_at_word=True)
    options = job_options.merged(given)
    if not command or not command[0]:
        raise Invalid("No command given to execute")
    if options.get("mpi", "none") != "none":
        raise Invalid("--mpi cannot be honoured by gflow; start the ranks of an MPI program with mpirun")
    allocation = EnclosingJob.around_us()
    if "jobid" in options and (allocation is None or options["jobid"] != allocation.job_id):
        raise Invalid("--jobid cannot be honoured by gflow; tasks start only from inside their job")
    if allocation is None:
        return _queue(job_options.merged(job_options.from_variables("SLURM_"), given), command)
    from gflow.cli.slurm.steps.step import run_step

    return run_step(allocation, options, command)
