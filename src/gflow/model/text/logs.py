"""A log as a reader without a terminal should get it."""

import re

from gflow.model.text.encoding import readable

_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movements
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles and links
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
CUDA_OUT_OF_MEMORY = (
    r"(?:CUDA|HIP)(?: error:)? out of memory|torch\.(?:cuda\.)?OutOfMemoryError|CUDA_ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|OOM when allocating tensor"
    r"|RESOURCE_EXHAUSTED: Out of memory|cupy\.cuda\.memory\.OutOfMemoryError"
)
"""A pattern for what the common frameworks print."""


def plain_lines(data: bytes) -> list[str]:
    """Without escapes, and with only the last state of each progress bar."""
    lines = _ESCAPES.sub("", readable(data)).removesuffix("\n").split("\n") if data else []
    return [line.rstrip().rpartition("\r")[2] for line in lines]


def end_of(text: str, max_bytes: int) -> str:
    data = text.encode()
    return data[max(0, len(data) - max_bytes) :].decode(errors="ignore")
