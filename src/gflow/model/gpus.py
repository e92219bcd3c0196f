"""What the machine offers, as last seen."""

from msgspec import Struct


class GpuProcess(Struct, frozen=True):
    pid: int
    memory_mb: int | None = None
    outside: bool = False
    """It is known to belong to no job. A pid from another namespace is not known either way."""


class Gpu(Struct, frozen=True):
    index: int
    uuid: str
    model: str | None = None
    memory_mb: int | None = None
    used_mb: int | None = None
    load: int | None = None
    processes: tuple[GpuProcess, ...] = ()
    fault: str | None = None
    """Why its processes are unknown. Such a GPU is not given out."""


class Machine(Struct, frozen=True):
    memory_mb: int
    gpus: tuple[Gpu, ...] = ()
    unified_memory: bool = False
    """The GPUs have no memory of their own and use the host's."""
    fault: str | None = None
    """Why even the number of GPUs is unknown."""
