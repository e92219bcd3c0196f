"""Barring devices under cgroup v2, which takes a BPF program. Standard library only."""

import ctypes
import os
import struct
from collections.abc import Collection

_SYSCALL = {"x86_64": 321, "aarch64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI = 15, 6, 2
_LOAD_WORD, _AND, _SKIP_UNLESS, _SET, _EXIT = 0x61, 0x57, 0x55, 0xB7, 0x95
_CHARACTER_DEVICE = 2


def _instruction(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | target, offset, value)


def _program(devices: Collection[int]) -> bytes:
    """Register 1 points at the kind of access, the major and the minor. The answer in register 0 allows if it is 1."""
    steps = [_instruction(_LOAD_WORD, register, 1, 4 * word) for word, register in enumerate((2, 3, 4))]
    steps.append(_instruction(_AND, 2, value=0xFFFF))
    for device in devices:
        steps += [
            _instruction(_SKIP_UNLESS, 2, offset=4, value=_CHARACTER_DEVICE),
            _instruction(_SKIP_UNLESS, 3, offset=3, value=os.major(device)),
            _instruction(_SKIP_UNLESS, 4, offset=2, value=os.minor(device)),
            _instruction(_SET, value=0),
            _instruction(_EXIT),
        ]
    return b"".join([*steps, _instruction(_SET, value=1), _instruction(_EXIT)])


def _bpf(command: int, attributes: bytes) -> int:
    number = _SYSCALL.get(os.uname().machine)
    if number is None:
        raise OSError(0, "BPF is not known on this architecture")
    libc = ctypes.CDLL(None, use_errno=True)
    result: int = libc.syscall(
        ctypes.c_long(number), ctypes.c_long(command), attributes, ctypes.c_long(len(attributes))
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def bar(group: str, devices: Collection[int]) -> None:
    """The program lives as long as the group."""
    code = _program(devices)
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"")
    where = (ctypes.addressof(text), ctypes.addressof(licence))
    program = _bpf(_PROG_LOAD, struct.pack("=IIQQ", _TYPE_CGROUP_DEVICE, len(code) // 8, *where))
    try:
        directory = os.open(group, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _bpf(_PROG_ATTACH, struct.pack("=IIII", directory, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
        finally:
            os.close(directory)
    finally:
        os.close(program)
