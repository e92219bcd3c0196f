"""Asks the NVML reader, with a deadline, and replaces it when it hangs or fails."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from gflow.interpreter import module_command
from gflow.machine.gpus.reading import Question, Reading

_MAX_PATIENCE_SECS = 120


class Sampler:
    def __init__(self, deadline_secs: float) -> None:
        self._deadline = self._patience = deadline_secs
        self._reader: asyncio.subprocess.Process | None = None
        self._is_spent = False

    async def read(self, question: Question, on_xid: Callable[[int, int], None]) -> Reading:
        """One call at a time. A failure is a reading with a fault."""
        try:
            async with asyncio.timeout(self._patience):
                reading = await self._ask(question, on_xid)
        except TimeoutError:
            reading = Reading(fault=f"NVML did not answer within {self._patience:g} s", unanswered=True)
            # A driver that is only slow to start must get through in the end.
            self._patience = min(2 * self._patience, max(_MAX_PATIENCE_SECS, self._deadline))
        except (OSError, msgspec.DecodeError) as error:
            reading = Reading(fault=f"the NVML reader failed ({error})", unanswered=True)
        else:
            self._patience = self._deadline
        if reading.fault or reading.absent:
            self.close()  # a mended driver is seen only by a process that loads its library afresh
        return reading

    def close(self) -> None:
        if self._reader is not None and not self._is_spent:
            self._is_spent = True
            with suppress(ProcessLookupError):
                self._reader.kill()

    async def _ask(self, question: Question, on_xid: Callable[[int, int], None]) -> Reading:
        if self._reader is not None and (self._is_spent or self._reader.returncode is not None):
            await self._reader.wait()  # one that is stuck in the kernel is not joined by another
            self._reader = None
        if self._reader is None:
            pipe = asyncio.subprocess.PIPE
            command = module_command("gflow.machine.gpus.nvml_reader")
            self._reader = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, start_new_session=True, limit=1 << 24
            )
            self._is_spent = False
        assert self._reader.stdin is not None
        assert self._reader.stdout is not None
        if self._reader.stdin.is_closing():  # uvloop would raise a RuntimeError
            raise OSError("it exited")
        self._reader.stdin.write(msgspec.json.encode(question) + b"\n")
        async for line in self._reader.stdout:
            reading = msgspec.json.decode(line, type=Reading)
            if not reading.is_interim:
                return reading
            for card, xid in reading.xids:
                on_xid(card, xid)
        raise OSError("it exited")
