"""The names by which people ask for a model of GPU."""

import re
from collections.abc import Mapping
from functools import lru_cache


@lru_cache(maxsize=1024)
def is_model(wanted: str | None, model: str | None) -> bool:
    """By whole words, so `a10` is not an A100; but `rtx4090` is an RTX 4090, and `a100-80gb` an A100-SXM4-80GB."""
    if wanted is None:
        return True
    words, parts = (re.findall("[a-z0-9]+", text.lower()) for text in (model or "", wanted))
    phrases = {"".join(words[first:last]) for last in range(len(words) + 1) for first in range(last)}
    return bool(parts) and phrases.issuperset(parts)


def aliased(wanted: str | None, aliases: Mapping[str, str]) -> str | None:
    """Takes `slurm.gpu_aliases`, with its keys in lower case. None stands for any model."""
    model = aliases.get((wanted or "").lower())
    return wanted if model is None else None if model.lower() == "any" else model
