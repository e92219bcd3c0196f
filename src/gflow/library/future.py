"""The future of a call that runs as a job."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

_Result = TypeVar("_Result")


class JobFuture(Future[_Result]):
    """It is running from its job's first start to its last attempt's end, and cannot be cancelled in that time."""

    def __init__(self, job_id: int, withdraw: Callable[[], bool]) -> None:
        super().__init__()
        self._job_id = job_id
        self._withdraw: Callable[[], bool] | None = withdraw
        self._deciding = threading.Lock()
        self._is_withdrawn = False

    @property
    def job_id(self) -> int:
        """The id of its job. After a retry, that of the latest attempt."""
        return self._job_id

    def cancel(self) -> bool:
        """True if the function has not begun, and so never will. It needs no answer from the daemon."""
        with self._deciding:
            is_first = self._withdraw is not None and self._withdraw()
            self._decide(is_withdrawn=is_first)
        if not self._is_withdrawn:
            return False
        try:
            return super().cancel()  # runs the callbacks, so no lock may be held
        finally:
            if is_first:  # only this makes `wait` and `as_completed` see it as done
                self.set_running_or_notify_cancel()

    def _decide(self, is_withdrawn: bool) -> None:
        """The first word on whether the call runs is the last."""
        if self._withdraw is not None:
            self._is_withdrawn, self._withdraw = is_withdrawn, None
            if not is_withdrawn and not self.done():
                self.set_running_or_notify_cancel()


def begin(future: JobFuture[_Result]) -> bool:
    """Marks it as running, unless it was cancelled."""
    with future._deciding:
        future._decide(is_withdrawn=False)
    return not future._is_withdrawn


def move(future: JobFuture[_Result], job_id: int) -> None:
    future._job_id = job_id


def settle(future: JobFuture[_Result], value: _Result, error: BaseException | None) -> None:
    with suppress(InvalidStateError):  # its holder has set a result
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
