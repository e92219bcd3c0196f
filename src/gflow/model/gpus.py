"""What the machine offers, as last seen."""

import re
from functools import lru_cache

from msgspec import Struct


class ProcessOnGpu(Struct, frozen=True):
    pid: int
    memory_mb: int | None = None
    outside: bool = False
    """It is known to belong to no job. A pid from another namespace is not known either way."""
    job: int | None = None


class Gpu(Struct, frozen=True):
    index: int
    uuid: str
    model: str | None = None
    memory_mb: int | None = None
    used_mb: int | None = None
    load: int | None = None
    processes: tuple[ProcessOnGpu, ...] = ()
    fault: str | None = None
    """Why its processes are unknown. Such a GPU is not given out."""
    minor: int | None = None
    """The N of /dev/nvidiaN."""
    near_cores: tuple[int, ...] = ()
    distances: tuple[int, ...] = ()
    """To each GPU by index: 0 over NVLink, and more for each hop of PCIe."""


class Machine(Struct, frozen=True):
    memory_mb: int
    gpus: tuple[Gpu, ...] = ()
    unified_memory: bool = False
    """The GPUs have no memory of their own and use the host's."""
    fault: str | None = None
    """Why even the number of GPUs is unknown."""
    cpus: int = 1
    cores: tuple[int, ...] = ()
    """Those to which jobs can be pinned, with the threads of one core side by side."""


@lru_cache(maxsize=1024)
def is_model(wanted: str | None, model: str | None) -> bool:
    """By whole words, so `a10` is not an A100; but `rtx4090` is an RTX 4090, and `a100-80gb` an A100-SXM4-80GB."""
    if wanted is None:
        return True
    words, parts = (re.findall("[a-z0-9]+", text.lower()) for text in (model or "", wanted))
    phrases = {"".join(words[first:last]) for last in range(len(words) + 1) for first in range(last)}
    return bool(parts) and phrases.issuperset(parts)
