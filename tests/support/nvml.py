"""Builds the stand-ins for NVML and CUDA, and writes the scenes that they play."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from unittest import SkipTest

LIBRARY = "libnvidia-ml.so.1"
MEMORY_MB = 24576

OK, HANG, STALL = "ok", "hang", "stall"
NOT_SUPPORTED = "error 3"
NO_PERMISSION = "error 4"
DRIVER_NOT_LOADED = "error 9"
GPU_IS_LOST = "error 15"
VERSION_MISMATCH = "error 18"

_SOURCES = Path(__file__).parent
_BUILDS = Path(__file__).parents[2] / ".tools" / "nvml"

Answer = str | int | Mapping[int, int | None]
"""Text as nvml.c describes it, or for a process list, each pid's MiB."""


def build(without: Collection[str] = (), name: str = "nvml") -> Path:
    """The library, less the named symbols. pytest takes the `SkipTest` of a machine that cannot build it as a skip."""
    if sys.platform != "linux" or not shutil.which("cc"):
        raise SkipTest("the stand-in NVML needs Linux and a C compiler (cc)")
    exports = "{ global: nvml*; cu*; local: " + "".join(f"{symbol}; " for symbol in sorted(without)) + "*; };"
    source = _SOURCES / f"{name}.c"
    text = source.read_bytes() + (_SOURCES / "scene.h").read_bytes() + exports.encode()
    library = _BUILDS / f"{hashlib.sha256(text).hexdigest()[:16]}.so"
    if not library.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILDS) as scratch:  # parallel workers may build it at the same time
            Path(scratch, "exports").write_text(exports)
            flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-Wl,--version-script=exports"]
            subprocess.run(["cc", *flags, "-o", LIBRARY, source], cwd=scratch, check=True)
            os.replace(Path(scratch, LIBRARY), library)
    return library


def uuid_of(name: str, kind: str = "GPU") -> str:
    """In the driver's form."""
    return f"{kind}-{uuid.uuid5(uuid.NAMESPACE_OID, name)}"


class Nvml:
    """A driver with idle GPUs, for the processes that are given `env`."""

    def __init__(self, directory: Path, gpus: int = 2) -> None:
        (directory / "uses").mkdir(parents=True)
        self._directory, self._scene = directory, directory / "scene"
        self.env = {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")])),
            "NVML_SCENE": str(self._scene),
        }
        self._answers: dict[str, Answer] = {}
        self.install()
        self.driver(init=OK, count=gpus)
        for index in range(gpus):
            self.gpu(index, handle=OK, name="Stand-in 24GB", uuid=f"GPU-stand-in-{index}")
            self.gpu(index, memory=f"{MEMORY_MB} 0", load=0, compute={}, graphics={})

    def install(self, without: Collection[str] = ()) -> None:
        self._replace(self._directory / LIBRARY, build(without).read_bytes())

    def install_cuda(self, works: bool = True) -> None:
        self._replace(self._directory / "libcuda.so.1", build(name="cuda").read_bytes() if works else b"")

    def cards(self, names: str) -> None:
        """Idle cards in this order, each known by a letter, in place of all that were there."""
        answers: dict[str, Answer] = {key: answer for key, answer in self._answers.items() if not key[0].isdigit()}
        for index, name in enumerate(names):
            (self._directory / f"nvidia{index}").touch()
            card: dict[str, Answer] = {"handle": OK, "name": "Stand-in 24GB", "uuid": uuid_of(name), "minor": index}
            card |= {"memory": f"{MEMORY_MB} 0", "load": 0, "compute": {}}
            answers |= {f"{index}.{query}": answer for query, answer in card.items()}
        self._answers = answers
        self.driver(count=len(names))

    def split(self, index: int, profiles: Mapping[int, str]) -> None:
        """Puts a card in MIG mode, with instances in these slots. Each one's UUID comes from `INDEX.SLOT.PROFILE`."""
        self._answers = {key: answer for key, answer in self._answers.items() if not key.startswith(f"{index}.mig")}
        answers: dict[str, Answer] = {"mig": 1, "compute": NO_PERMISSION, "load": NOT_SUPPORTED}
        for slot, profile in profiles.items():
            instance: dict[str, Answer] = {
                "handle": OK,
                "name": f"Stand-in 24GB MIG {profile}",
                "uuid": uuid_of(f"{index}.{slot}.{profile}", "MIG"),
                "memory": f"{int(profile.partition('.')[2][:-2]) * 1024} 0",
                "compute": {},
                "ids": f"{slot + 7} 0",
            }
            answers |= {f"mig{slot}.{query}": answer for query, answer in instance.items()}
        self.gpu(index, **answers)

    def xid(self, index: int, xid: int) -> None:
        self.gpu(index, xids=f"{self._answers.get(f'{index}.xids', '')} {xid}")

    def using(self, megabytes: object) -> str:
        """Shell text with which a job of one GPU takes that much of its memory."""
        return f'echo {megabytes} > "{self._directory}/uses/$GFLOW_GPU_UUIDS.$$"'

    def uninstall(self) -> None:
        """Leaves an empty file, which cannot be loaded and hides a real library."""
        self._replace(self._directory / LIBRARY, b"")

    def driver(self, **answers: Answer) -> None:
        self._answers |= answers
        lines = (f"{key} {_text(answer)}\n" for key, answer in self._answers.items())
        self._replace(self._scene, os.fsencode("".join(lines)))

    def gpu(self, index: int, **answers: Answer) -> None:
        self.driver(**{f"{index}.{query}": answer for query, answer in answers.items()})

    def _replace(self, path: Path, content: bytes) -> None:
        draft = self._directory / "draft"
        draft.write_bytes(content)
        draft.replace(path)


def _text(answer: Answer) -> str:
    if isinstance(answer, Mapping):
        return " ".join(f"{pid}:{-1 if mib is None else mib}" for pid, mib in answer.items())
    return str(answer)
