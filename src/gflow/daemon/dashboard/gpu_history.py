"""Each GPU's recent load and memory. It is kept in memory, and begins anew with the daemon."""

from collections import deque

from msgspec import Struct

from gflow.model.gpus import Machine

STEP_SECS = 10
POINTS = 180

_Readings = dict[int, tuple[int | None, int | None]]


class Series(Struct):
    """One value for each step, the last for now; null where nothing is known."""

    index: int
    load_percent: list[int | None]
    memory_used_mb: list[int | None]


class GpuHistory:
    """Only changes are noted, the last of each step, so an idle machine costs nothing."""

    def __init__(self) -> None:
        self._machine: Machine | None = None
        self._changes: deque[tuple[int, _Readings]] = deque(maxlen=POINTS + 1)

    def note(self, machine: Machine, clock: float) -> None:
        if machine is self._machine:
            return
        self._machine, step = machine, int(clock // STEP_SECS)
        if self._changes and self._changes[-1][0] == step:
            self._changes.pop()
        self._changes.append((step, {gpu.index: (gpu.load, gpu.used_mb) for gpu in machine.gpus if not gpu.fault}))

    def series(self, clock: float) -> list[Series]:
        last, changes = int(clock // STEP_SECS), self._changes.copy()
        found = [Series(gpu.index, [], []) for gpu in (self._machine.gpus if self._machine else ())]
        readings: _Readings = {}
        for step in range(last - POINTS + 1, last + 1):
            while changes and changes[0][0] <= step:
                readings = changes.popleft()[1]
            for series in found:
                load, used_mb = readings.get(series.index, (None, None))
                series.load_percent.append(load)
                series.memory_used_mb.append(used_mb)
        return found
