"""One answer from NVML."""

from msgspec import Struct

from gflow.model.gpus import Gpu


class Reading(Struct, frozen=True, omit_defaults=True):
    gpus: tuple[Gpu, ...] = ()
    unified: bool = False
    absent: bool = False
    """There is no library."""
    no_driver: bool = False
    fault: str | None = None
    unanswered: bool = False
    """The fault is that no answer came, which leaves open whether there is a library."""
