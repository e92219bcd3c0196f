"""What a run was seen to use, and what was found wrong with that."""

from typing import Literal, TypeVar

from msgspec import Struct, structs

from gflow.model.shares import Shares, gpu_secs

_Figure = TypeVar("_Figure", int, float)

AlertKind = Literal["idle", "wrong_gpu", "over_memory"]
"""Of a running job, which may be cancelled for it."""
WarningKind = Literal[AlertKind, "suspect_gpu", "idle_timeout", "in_the_way"]


class Alert(Struct, frozen=True):
    kind: WarningKind
    text: str


class HostUse(Struct, frozen=True):
    cpu_secs: float | None = None
    memory_mb: int | None = None
    terminal_used_at: float | None = None
    """When one of its terminals last had input or output."""


class Measured(Struct, frozen=True, omit_defaults=True):
    cpu_secs: float | None = None
    peak_memory_mb: int | None = None
    peak_gpu_memory_mb: int | None = None
    """On any one GPU."""
    watched_gpu_secs: float = 0
    busy_gpu_secs: float = 0
    """The watched time, weighted by load."""
    alerts: tuple[Alert, ...] = ()
    port: int | None = None
    """On which a service was seen to listen."""
    may_be_loading: bool = False
    """It has not yet been seen to answer otherwise than with HTTP's 503."""
    shares: Shares = ()

    def gpu_secs(self, gpus: int, start: float, end: float) -> tuple[float, float, float]:
        """What the run is charged, how much of that was watched, and how much was used."""
        held = gpu_secs(self.shares, gpus, start, end)
        watched = self.watched_gpu_secs * (held / (gpus * (end - start)) if held and self.shares else 1)
        return held, watched, min(watched, self.busy_gpu_secs)

    @property
    def gpu_load_percent(self) -> float | None:
        return 100 * self.busy_gpu_secs / self.watched_gpu_secs if self.watched_gpu_secs else None


NOT_MEASURED = Measured()


def with_host_use(measured: Measured | None, use: HostUse) -> Measured | None:
    if use == HostUse():
        return measured
    old = measured or Measured()
    return structs.replace(
        old, cpu_secs=highest(old.cpu_secs, use.cpu_secs), peak_memory_mb=highest(old.peak_memory_mb, use.memory_mb)
    )


def highest(*figures: _Figure | None) -> _Figure | None:
    return max((figure for figure in figures if figure is not None), default=None)
