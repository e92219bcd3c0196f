"""Commands that would give a container other GPUs than the job's own."""

import re

_ENGINE = re.compile(rb"\b(?:docker|podman|nerdctl)\b")
_GPU_CHOICE = re.compile(
    rb"""--gpus[= ]+["'\\]*(?:all\b|device=["'\\]*(?:\d|\$\{?CUDA_VISIBLE_DEVICES))"""
    rb"""|\b(?:run|create)\b(?: +-[-\w]+(?:(?:=| +)[^- ]\S*)?){0,40}? +--gpus[= ]+["']?(?:count=)?\d"""
    rb"|nvidia\.com/gpu=(?:all\b|\d)|NVIDIA_VISIBLE_DEVICES=[\"']?(?:all\b|\d)"
)
_COMMENT = re.compile(rb"(?m)^[ \t]*#.*")


def container_warning(shell_text: bytes) -> str | None:
    if _ENGINE.search(shell_text) and (found := _GPU_CHOICE.search(_COMMENT.sub(b"", shell_text))):
        return (
            f"with `{found[0].decode()}` the container may take other jobs' GPUs;"
            ' name its own, as in --gpus "\\"device=$GFLOW_GPU_UUIDS\\""'
        )
    return None
