"""What NVML says of one card. Only the list of processes is needed: any other query may fail."""

import os
from collections.abc import Callable
from ctypes import byref
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import pynvml
from msgspec import structs

from gflow.machine.gpus.reading import Card, Question
from gflow.model.gpus import Gpu, Health, ProcessOnGpu, profile_in

_T = TypeVar("_T")
ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_MIB = 1 << 20
_PCIE_DISTANCE, _UNKNOWN_DISTANCE = 10, 100
_RECOVERY_ACTION_FIELD = 230  # older bindings have no name for it
_MAX_PROCESSES = {pynvml.NVML_COMPUTEMODE_PROHIBITED: 0, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: 1}
_MIG_MINORS = Path("/proc/driver/nvidia-caps/mig-minors")
_UNLISTED_ADVICE = "to use it all the same, set gpu_watch.require_process_list = false"


def optional(query: Callable[..., _T], *arguments: object) -> _T | None:
    try:
        return query(*arguments)
    except (*ERRORS, UnicodeDecodeError):  # the binding decodes a name strictly
        return None


def read_card(index: int, handle: Any, count: int, question: Question) -> tuple[Card, bool]:
    """The card, and whether it says that it has no memory of its own."""
    is_split = (optional(pynvml.nvmlDeviceGetMigMode, handle) or [None])[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    gpu, unified = _read_device(index, handle, question, lists_processes=not is_split)
    minor, near_cores, distances = optional(_place_of, index, gpu.uuid, count, question.released) or (None, (), ())
    gpu = structs.replace(
        gpu,
        minor=minor,
        near_cores=near_cores,
        distances=distances,
        load=optional(lambda: int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)),
        health=gpu.health if gpu.health.is_lost else _health(handle, gpu.health),
        is_split=is_split,
    )
    try:
        return Card(gpu, _instances(gpu, handle, question) if is_split else ()), unified
    except ERRORS as error:
        return Card(structs.replace(gpu, fault=f"NVML cannot list its MIG instances: {error}")), unified


def unreadable(index: int, error: Exception) -> Card:
    return Card.unread(index, f"NVML: {error}", health_by(error))


def health_by(error: Exception) -> Health:
    """A card that is lost often answers only with an unknown error."""
    code = getattr(error, "value", None)
    is_lost = code in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN)
    return Health(is_lost=is_lost, needs_reset=code == pynvml.NVML_ERROR_RESET_REQUIRED)


def _read_device(index: int, handle: Any, question: Question, lists_processes: bool = True) -> tuple[Gpu, bool]:
    """What a card and an instance have in common."""
    memory, unified, fault, health = None, False, None, Health()
    processes: tuple[ProcessOnGpu, ...] = ()
    try:
        # The first version counts what the driver reserves for itself as used.
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
        unified = not memory.total
    except pynvml.NVMLError_Unknown:  # the list of processes shows whether the card is lost
        pass
    except ERRORS as error:
        unified, health = isinstance(error, pynvml.NVMLError_NotSupported), health_by(error)
        fault = f"NVML: {error}" if health != Health() else None
    try:
        processes = _processes(handle) if lists_processes else ()
    except pynvml.NVMLError_NotSupported as error:
        if question.needs_process_list:
            fault = f"NVML cannot list its processes: {error}; {_UNLISTED_ADVICE}"
    except ERRORS as error:
        fault, health = f"NVML cannot list its processes: {error}", health_by(error)
    total_mb, used_mb = (memory.total // _MIB, memory.used // _MIB) if memory and not unified else (None, None)
    other_mb = max(0, (used_mb or 0) - sum(process.memory_mb or 0 for process in processes))
    if other_mb and optional(pynvml.nvmlDeviceGetNumaNodeId, handle) is not None:
        other_mb = 0  # the kernel manages such a card's memory, and keeps its caches there
    gpu = Gpu(
        index=index,
        uuid=optional(pynvml.nvmlDeviceGetUUID, handle) or f"unknown-gpu-{index}",
        model=optional(pynvml.nvmlDeviceGetName, handle),
        memory_mb=total_mb,
        used_mb=used_mb,
        processes=processes,
        other_mb=other_mb,
        fault=fault,
        health=health,
    )
    return gpu, unified


def _processes(handle: Any) -> tuple[ProcessOnGpu, ...]:
    """Under MPS the server is the compute process, and its clients are listed apart."""
    computing = _listed("Compute", handle) | (optional(_listed, "MPSCompute", handle) or {})
    drawing = optional(_listed, "Graphics", handle) or {}
    return tuple(
        ProcessOnGpu(pid, None if size is None else size // _MIB, computes=pid in computing, draws=pid in drawing)
        for pid, size in (drawing | computing).items()
    )


def _listed(kind: str, handle: Any) -> dict[int, int | None]:
    """Each process's bytes. One that is in two lists has all its memory in both."""
    for tries_left in (2, 1, 0):
        try:
            try:
                found = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v3")(handle)
            except (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLLibraryMismatchError):
                found = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v2")(handle)
            return {process.pid: process.usedGpuMemory for process in found}
        except pynvml.NVMLError_InsufficientSize:  # the list grew during the call
            if not tries_left:
                raise
    raise AssertionError


def _health(handle: Any, so_far: Health) -> Health:
    return structs.replace(
        so_far,
        recovery_action=optional(_recovery_action, handle) or 0,
        remapping_failed=bool(optional(lambda: pynvml.nvmlDeviceGetRemappedRows(handle)[-1])),
        fabric_is_ready=optional(_fabric_is_ready, handle) is not False,
        max_processes=_MAX_PROCESSES.get(optional(pynvml.nvmlDeviceGetComputeMode, handle)),
    )


def _recovery_action(handle: Any) -> int:
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
    return int(field.value.uiVal) if field.nvmlReturn == pynvml.NVML_SUCCESS else 0


def _fabric_is_ready(handle: Any) -> bool:
    fabric = pynvml.c_nvmlGpuFabricInfoV_t()
    pynvml.nvmlDeviceGetGpuFabricInfoV(handle, byref(fabric))
    is_set_up = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status == pynvml.NVML_SUCCESS
    return bool(is_set_up or fabric.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED)


def _instances(card: Gpu, card_handle: Any, question: Question) -> tuple[Gpu, ...]:
    """Their handles are never kept: one dies with its instance, and may be reused for another."""
    found = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card_handle)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card_handle, slot)
        except pynvml.NVMLError_NotFound:  # an empty slot
            continue
        gpu, _ = _read_device(card.index, handle, question)
        profile = profile_in(gpu.model or "") or optional(_profile_by_size, handle)
        found.append(
            structs.replace(
                gpu,
                uuid=pynvml.nvmlDeviceGetUUID(handle),  # without it, no job could be sent there
                model=f"{card.model or ''} MIG {profile or ''}".strip(),
                fault=gpu.fault or card.fault,
                minor=card.minor,
                near_cores=card.near_cores,
                distances=card.distances,
                health=gpu.health if gpu.health.is_lost else card.health,
                instance_of=card.index,
                profile=profile,
                access_nodes=optional(_access_nodes, card.minor, handle) or (),
            )
        )
    return tuple(found)


def _profile_by_size(handle: Any) -> str:
    """For drivers that leave it out of the name."""
    size = pynvml.nvmlDeviceGetAttributes(handle)
    part = f"{size.computeInstanceSliceCount}c." * (size.computeInstanceSliceCount < size.gpuInstanceSliceCount)
    return f"{part}{size.gpuInstanceSliceCount}g.{-(-size.memorySizeMB // 1024)}gb"


def _access_nodes(card_minor: int | None, handle: Any) -> tuple[str, ...]:
    gpu_instance = f"gpu{card_minor}/gi{pynvml.nvmlDeviceGetGpuInstanceId(handle)}"
    names = (f"{gpu_instance}/access", f"{gpu_instance}/ci{pynvml.nvmlDeviceGetComputeInstanceId(handle)}/access")
    minors = _mig_minors()
    return tuple(f"/dev/nvidia-caps/nvidia-cap{minors[name]}" for name in names if name in minors)


@cache
def _mig_minors() -> dict[str, str]:
    words = _MIG_MINORS.read_text().split() if os.access(_MIG_MINORS, os.R_OK) else []
    return dict(zip(words[::2], words[1::2], strict=False))


@cache
def _place_of(
    index: int, uuid: str, count: int, released: frozenset[int]
) -> tuple[int | None, tuple[int, ...], tuple[int, ...]]:
    """Its device's number, its near cores and its distances, which last as long as the same cards are there."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)

    def distance_to(other: int) -> int:
        distance = 0 if other == index else None if other in released else optional(_distance, handle, other)
        return _UNKNOWN_DISTANCE if distance is None else distance

    minor = optional(pynvml.nvmlDeviceGetMinorNumber, handle)
    return minor, optional(_near_cores, handle) or (), tuple(map(distance_to, range(count)))


def _distance(handle: Any, other_index: int) -> int:
    other = pynvml.nvmlDeviceGetHandleByIndex(other_index)
    # Asked of the pair, since the far end of a link may be a switch.
    link = optional(pynvml.nvmlDeviceGetP2PStatus, handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if link == pynvml.NVML_P2P_STATUS_OK:
        return 0
    return _PCIE_DISTANCE + int(pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, other))


def _near_cores(handle: Any) -> tuple[int, ...]:
    masks = pynvml.nvmlDeviceGetCpuAffinity(handle, -(-(os.cpu_count() or 1) // 64))
    return tuple(64 * word + bit for word, mask in enumerate(masks) for bit in range(64) if mask >> bit & 1)
