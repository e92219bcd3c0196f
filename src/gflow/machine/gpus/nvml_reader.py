"""The child process that talks to NVML, so that a call which never returns costs only this process.

It answers each line of input, a JSON list of GPU indices or null for all, with one JSON `Reading`.
"""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
import pynvml

from gflow.machine.gpus.reading import Reading
from gflow.model.gpus import Gpu, ProcessOnGpu

_T = TypeVar("_T")
_MIB = 1 << 20
_PCIE_DISTANCE, _UNKNOWN_DISTANCE = 10, 100
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)


def _optional(query: Callable[[], _T]) -> _T | None:
    try:
        return query()
    except (*_ERRORS, UnicodeDecodeError):  # the binding decodes a name strictly
        return None


def _compute_processes(handle: Any) -> list[Any]:
    for tries_left in (2, 1, 0):
        try:
            try:
                return list(pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle))
            except (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLLibraryMismatchError):
                return list(pynvml.nvmlDeviceGetComputeRunningProcesses_v2(handle))
        except pynvml.NVMLError_InsufficientSize:  # the list grew during the call
            if not tries_left:
                raise
    raise AssertionError


def _distance(handle: Any, other_index: int) -> int:
    other = pynvml.nvmlDeviceGetHandleByIndex(other_index)
    # Asked of the pair, since the far end of a link may be a switch.
    link = _optional(lambda: pynvml.nvmlDeviceGetP2PStatus(handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK))
    if link == pynvml.NVML_P2P_STATUS_OK:
        return 0
    return _PCIE_DISTANCE + int(pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, other))


def _near_cores(handle: Any) -> tuple[int, ...]:
    masks = pynvml.nvmlDeviceGetCpuAffinity(handle, -(-(os.cpu_count() or 1) // 64))
    return tuple(64 * word + bit for word, mask in enumerate(masks) for bit in range(64) if mask >> bit & 1)


@cache
def _place_of(index: int, uuid: str, count: int) -> tuple[int | None, tuple[int, ...], tuple[int, ...]]:
    """Its device's number, its near cores and its distances, which last as long as the same cards are there."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)

    def distance_to(other: int) -> int:
        distance = 0 if other == index else _optional(lambda: _distance(handle, other))
        return _UNKNOWN_DISTANCE if distance is None else distance

    minor = _optional(lambda: int(pynvml.nvmlDeviceGetMinorNumber(handle)))
    return minor, _optional(lambda: _near_cores(handle)) or (), tuple(map(distance_to, range(count)))


def _read_gpu(index: int, count: int) -> tuple[Gpu, bool]:
    """The GPU, and whether it says that it has no memory of its own."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except _ERRORS as error:
        return Gpu(index, f"unknown-gpu-{index}", fault=f"NVML: {error}"), False
    memory, unified, fault = None, False, None
    processes: tuple[ProcessOnGpu, ...] = ()
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        unified = not memory.total
    except _ERRORS as error:
        unified = isinstance(error, pynvml.NVMLError_NotSupported)
    try:
        processes = tuple(
            ProcessOnGpu(process.pid, None if process.usedGpuMemory is None else process.usedGpuMemory // _MIB)
            for process in _compute_processes(handle)
        )
    except _ERRORS as error:
        fault = f"NVML cannot list its processes: {error}"
    has_memory = memory is not None and not unified
    uuid = _optional(lambda: pynvml.nvmlDeviceGetUUID(handle)) or f"unknown-gpu-{index}"
    minor, near_cores, distances = _optional(lambda: _place_of(index, uuid, count)) or (None, (), ())
    gpu = Gpu(
        index=index,
        uuid=uuid,
        minor=minor,
        near_cores=near_cores,
        distances=distances,
        model=_optional(lambda: pynvml.nvmlDeviceGetName(handle)),
        memory_mb=memory.total // _MIB if memory and has_memory else None,
        used_mb=memory.used // _MIB if memory and has_memory else None,
        load=_optional(lambda: int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)),
        processes=processes,
        fault=fault,
    )
    return gpu, unified


def _read(indices: list[int] | None) -> Reading:
    try:
        count = pynvml.nvmlDeviceGetCount()
    except _ERRORS as error:
        return Reading(fault=f"NVML: {error}")
    found = [_read_gpu(index, count) for index in (range(count) if indices is None else indices)]
    return Reading(tuple(gpu for gpu, _ in found), unified=bool(found) and all(unified for _, unified in found))


def _die_with_parent() -> None:
    """A call that hangs never gets back to see the end of its input."""
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # A driver's library may print, so the answers go where it cannot.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    failure = None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        failure = Reading(absent=True)
    except _ERRORS as error:
        failure = Reading(fault=f"NVML: {error}", no_driver=isinstance(error, pynvml.NVMLError_DriverNotLoaded))
    for line in sys.stdin.buffer:
        answers.write(msgspec.json.encode(failure or _read(msgspec.json.decode(line))) + b"\n")
        answers.flush()


if __name__ == "__main__":
    main()
