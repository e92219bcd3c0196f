"""The child process that talks to NVML, so that a call which never returns costs only this process.

It answers each line of input, a JSON `Question`, with one JSON `Reading`. While that takes long, Xids are sent ahead
in interim readings, since a card that hangs is likely to have one, and a reader that hangs is killed.
"""

import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p, cast
from pathlib import Path
from typing import Any

import msgspec
import pynvml

from gflow.machine.gpus.nvml_queries import ERRORS, health_by, optional, read_card, unreadable
from gflow.machine.gpus.reading import Card, Question, Reading

_MOST_XIDS_AT_ONCE = 1000
_INTERIM_EVERY_SECS = 0.25
_MISMATCH = "the driver was upgraded but its old module is still loaded (NVML: version mismatch), which takes a reboot"


class _Session:
    """NVML, from its start to its shutdown. It keeps open every card that it has read, and collects their Xids."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._events = optional(pynvml.nvmlEventSetCreate)
        self._driver_version = optional(pynvml.nvmlSystemGetDriverVersion)
        self._opened: dict[int, int | None] = {}
        """Each card's handle, as an address."""

    def close(self) -> None:
        if self._events is not None:
            optional(pynvml.nvmlEventSetFree, self._events)
        optional(pynvml.nvmlShutdown)

    def read(self, question: Question) -> Reading:
        count = pynvml.nvmlDeviceGetCount()
        wanted = [index for index in range(count) if question.cards is None or index in question.cards]
        found = [self._card(index, count, question) for index in wanted if index not in question.released]
        return Reading(
            cards=tuple(card for card, _ in found),
            count=count,
            driver_version=self._driver_version,
            unified=bool(found) and all(unified for _, unified in found),
        )

    def take_xids(self) -> list[tuple[int, int]]:
        xids, index_of = [], {address: index for index, address in self._opened.copy().items()}
        for _ in range(_MOST_XIDS_AT_ONCE if self._events is not None else 0):
            if (event := optional(pynvml.nvmlEventSetWait_v2, self._events, 0)) is None:
                break
            if (index := index_of.get(_address(event.device))) is not None:
                xids.append((index, int(event.eventData)))
        return xids

    def _card(self, index: int, count: int, question: Question) -> tuple[Card, bool]:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except ERRORS as error:
            return unreadable(index, error), False
        if index not in self._opened:
            self._opened[index] = _address(handle)
            kinds = (
                optional(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0
            ) & pynvml.nvmlEventTypeXidCriticalError
            if kinds and self._events is not None:
                optional(pynvml.nvmlDeviceRegisterEvents, handle, kinds, self._events)
        return read_card(index, handle, count, question)


def _address(handle: Any) -> int | None:
    return cast(handle, c_void_p).value


def _open_card_nodes() -> set[int]:
    """The N of each /dev/nvidiaN that this process has open."""
    minors = set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if match := re.fullmatch(r"nvidia(\d+)", descriptor.readlink().name):
                minors.add(int(match[1]))
    return minors


class _Reader:
    def __init__(self, send: Callable[[Reading], None]) -> None:
        self._send, self._sending = send, threading.Lock()
        self._is_reading, self._asked_at = threading.Event(), 0.0
        self._session: _Session | None = None
        self._released: frozenset[int] = frozenset()
        self._minors: dict[int, int | None] = {}
        self._xids: list[tuple[int, int]] = []
        """Those of sessions that have been closed."""
        self._taking_xids = threading.Lock()

    def answer(self, question: Question) -> None:
        self._asked_at = time.monotonic()
        self._is_reading.set()
        reading = self._reading(question)
        with self._sending:
            self._is_reading.clear()
            self._send(msgspec.structs.replace(reading, xids=self._take_xids()))

    def send_xids_meanwhile(self) -> None:
        """For a thread of its own. Starting one for each reading would delay every hand-off."""
        while self._is_reading.wait():
            select.select((), (), (), _INTERIM_EVERY_SECS)
            with self._sending:
                is_slow = self._is_reading.is_set() and time.monotonic() - self._asked_at >= _INTERIM_EVERY_SECS
                if is_slow and (xids := self._take_xids()):
                    self._send(Reading(xids=xids, is_interim=True))

    def _take_xids(self) -> tuple[tuple[int, int], ...]:
        with self._taking_xids:
            earlier, self._xids = self._xids, []
            return (*earlier, *(self._session.take_xids() if self._session else ()))

    def _reading(self, question: Question) -> Reading:
        try:
            return self._read(question)
        except pynvml.NVMLError_LibraryNotFound:
            return Reading(absent=True)
        except pynvml.NVMLError_LibRmVersionMismatch:
            return Reading(fault=_MISMATCH, driver_mismatch=True)
        except ERRORS as error:
            no_driver = isinstance(error, pynvml.NVMLError_DriverNotLoaded)
            return Reading(fault=f"NVML: {error}", no_driver=no_driver, is_lost=health_by(error).is_lost)

    def _read(self, question: Question) -> Reading:
        if question.released - self._released:  # NVML cannot close one card alone
            self._close()
        self._session, self._released = self._session or _Session(), question.released
        reading = self._session.read(question)
        self._minors |= {card.gpu.index: card.gpu.minor for card in reading.cards}
        # A driver may open every card as NVML starts. Then only staying shut between readings lets go of one.
        if question.released and _open_card_nodes() - {
            n for i, n in self._minors.items() if i not in question.released
        }:
            self._close()
        return reading

    def _close(self) -> None:
        with self._taking_xids:
            session, self._session = self._session, None
            self._xids += session.take_xids() if session else ()
        if session is not None:
            session.close()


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

    def send(reading: Reading) -> None:
        answers.write(msgspec.json.encode(reading) + b"\n")
        answers.flush()

    reader = _Reader(send)
    threading.Thread(target=reader.send_xids_meanwhile, daemon=True).start()
    for line in sys.stdin.buffer:
        reader.answer(msgspec.json.decode(line, type=Question))


if __name__ == "__main__":
    main()
