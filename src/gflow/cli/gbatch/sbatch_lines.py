"""`#SBATCH` lines, as far as gbatch reads them: the resources and the name."""

from argparse import Namespace

from gflow.cli import program
from gflow.cli.slurm.arguments import Given
from gflow.cli.slurm.submit.job_options import (
    HARMLESS,
    RESOURCES,
    asks_for_requeue,
    directive_lines,
    merged,
    read_directive,
)
from gflow.cli.slurm.submit.resources import Resources, time_limit
from gflow.model.errors import Invalid

_QUIETLY = {
    "job-name", "partition", "account", "comment", "requeue", "no-requeue",
    *(name for entry in f"{RESOURCES} {HARMLESS}".split() for name in entry.rstrip("=?").split(",")),
}  # fmt: skip


def apply(options: Namespace, text: str, origin: str) -> None:
    """Fills in what the command line left open, and names each line that would have made a difference in Slurm."""
    given: Given = []
    warnings = []
    for number, line in directive_lines(text):
        try:
            given += read_directive(line)
        except Invalid as error:  # gflow ran such scripts, so they still run
            warnings.append(f"{origin}, line {number} is skipped: {str(error).partition(';')[0]}")
    found = merged(given)
    try:
        resources, limit = Resources(found), time_limit(found.get("time", "0"))
    except Invalid as error:
        if options.cluster is None:
            raise Invalid(f"{origin}, in its #SBATCH lines: {error}") from None
        program.warn([f"gbatch does not apply the #SBATCH lines of {origin}, which no single node could meet"])
        return
    skipped = [name for name in found if name not in _QUIETLY]
    if (resources.tasks or 1) > 1:
        skipped.append("ntasks")
    if resources.memory_mb == 0 or resources.has_token_memory:
        skipped.append("mem")
    if skipped:
        warnings.append(f"gbatch does not apply #SBATCH --{', --'.join(skipped)}; gflow slurm install gives an sbatch")
    program.warn(warnings)
    values = {
        "gpus": resources.gpus and (resources.gpus, resources.gpu_model),
        "cpus": resources.cpus,
        "memory": None if "mem" in skipped else resources.memory_mb,
        "time": limit,
        "requeue": asks_for_requeue(found),
        "name": None if options.name_template else found.get("job-name"),
    }
    vars(options).update({name: value for name, value in values.items() if value and getattr(options, name) is None})
