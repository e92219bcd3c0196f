"""Causes, from the words that real programs end with."""

import json

import pytest

from gflow.mcp.bounds import MAX_REPLY_BYTES, bounded
from gflow.mcp.causes import cause_of
from gflow.model.text.logs import end_of, plain_lines

FAILED = {
    "state": "Failed", "detail": "it exited with code 1", "reason": None, "exit_code": 1, "signal": None,
    "memory_limit_mb": None, "time_limit": None,
}  # fmt: skip
TORCHRUN_ENDS = """
W0101 10:00:00.000 7 torch/distributed/elastic/multiprocessing/api.py:897] Sending process 9 closing signal SIGTERM
Traceback (most recent call last):
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "cuda_out_of_memory"),
        (f"[rank1]: RuntimeError: CUDA error: out of memory{TORCHRUN_ENDS}", "cuda_out_of_memory"),
        ("jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 8", "cuda_out_of_memory"),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB", "host_out_of_memory"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "host_out_of_memory"),
        ("terminate called after throwing an instance of 'std::bad_alloc'", "host_out_of_memory"),
        ("/usr/bin/python3: No module named train", "missing_module"),
        ("ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory", "missing_library"),
        ("RuntimeError: No CUDA GPUs are available", "no_gpu"),
        ("OSError: [Errno 28] No space left on device", "disk_full"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'warnings.txt'", "missing_file"),
        ("CUDA out of memory, so the batch is halved\nepoch 2\nKeyError: 'loss'", "exception"),
        ("UserWarning: No module named 'apex'; using the slow path\nloss is nan", "unknown"),
        ("", "unknown"),
    ],
)
def test_the_last_real_error_in_the_log_is_the_cause(log, cause):
    assert cause_of(FAILED, log.splitlines()).name == cause


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"detail": "out of memory: it used 2G", "memory_limit_mb": 1024, "signal": 9}, "host_out_of_memory"),
        ({"exit_code": 137}, "killed"),
        ({"exit_code": None, "signal": 11}, "crash"),
        ({"exit_code": None, "reason": {"SystemError": "the machine restarted"}}, "system_error"),
        ({"state": "Cancelled", "reason": "CancelledByUser"}, "cancelled"),
    ],
)
def test_the_daemons_record_names_what_no_log_does(record, cause):
    assert cause_of(FAILED | record, ["epoch 1"]).name == cause


def test_log_loses_escapes_and_old_bars_but_no_output():
    log = b"\x1b[31mred\x1b[0m\r\n 1%\r50%\r100%\r\n\x1b]0;title\x07  got it via pip\n\n\xff\x00\x1b(Bend\r"
    assert plain_lines(log) == ["red", "100%", "  got it via pip", "", "\ufffdend"]
    assert (plain_lines(b""), end_of("aéé", 3)) == ([], "é")


@pytest.mark.parametrize(
    "large",
    [
        {"command": "x" * 2_000_000},
        {"parameters": {f"{n}{'k' * 500}": "\x01" * 500 for n in range(3000)}},
        {"jobs": [{"arguments": ["a" * 300] * 2000}] * 30},
    ],
)
def test_any_reply_is_cut_to_the_bound_and_says_so(large):
    data = bounded({"id": 7, **large})
    assert len(data) <= MAX_REPLY_BYTES
    assert json.loads(data).items() >= {"id": 7, "truncated": True}.items()
    assert json.loads(bounded({"id": 7})) == {"id": 7}
