"""Names that the look-alikes and the daemon must agree on: Slurm's file name patterns, and our own marks."""

import os
import re
from collections.abc import Mapping

NO_TASK = 4294967294
"""What `%a` gives outside an array."""
STEP_NAME = "gflow-srun"
"""What `srun` calls its process. The shepherd, which imports nothing from here, has the same name."""
LOOK_ALIKE_MARK, MARK_WITHIN_BYTES = "gflow slurm look-alike", 200
REAL_SLURM_VARIABLE = "GFLOW_REAL_SLURM"
"""Where it is set, a look-alike refuses to run."""


def job_fields(
    job_id: int, array_id: int, index: int | None, name: str, user: str, restarts: int
) -> dict[str, int | str]:
    """Each letter's value for a batch script."""
    return {
        **dict.fromkeys("jJ", job_id),
        **dict.fromkeys("nt", 0),
        "A": array_id,
        "a": NO_TASK if index is None else index,
        "x": name,
        "u": user,
        "N": os.uname().nodename.partition(".")[0],
        "s": "batch",
        "r": restarts,
    }


def expand(pattern: str, fields: Mapping[str, int | str]) -> str:
    """Takes each letter's value. As in Slurm, an unknown letter stays, and a backslash turns all of them off."""
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def value_of(match: re.Match[str]) -> str:
        value = "%" if match[2] == "%" else fields.get(match[2], match[0])
        return str(value).zfill(min(int(match[1] or 0), 10)) if isinstance(value, int) else value

    return re.sub(r"%([0-9]{0,9})([A-Za-z%])", value_of, pattern)
