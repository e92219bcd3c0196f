"""Slurm's file name patterns, for the daemon and for `srun`."""

import re
from collections.abc import Mapping

NO_TASK = 4294967294
"""What `%a` gives outside an array."""


def expand(pattern: str, fields: Mapping[str, int | str]) -> str:
    """Takes each letter's value. As in Slurm, an unknown letter stays, and a backslash turns all of them off."""
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def value_of(match: re.Match[str]) -> str:
        value = "%" if match[2] == "%" else fields.get(match[2], match[0])
        return str(value).zfill(min(int(match[1] or 0), 10)) if isinstance(value, int) else value

    return re.sub(r"%([0-9]{0,9})([A-Za-z%])", value_of, pattern)
