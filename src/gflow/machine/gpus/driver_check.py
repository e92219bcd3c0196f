"""Whether a new process can still use the driver.

After an upgrade of the package, processes that have the old library go on working, and only new ones fail.
"""

import asyncio
import subprocess
import sys
from contextlib import suppress

# The flags ask NVML to open no card and to need none, which keeps this quick and off the cards that are drained.
_CODE = "import ctypes, os; os._exit(min(ctypes.CDLL('libnvidia-ml.so.1').nvmlInitWithFlags(3), 255))"


async def fails_in_a_new_process(deadline_secs: float) -> bool:
    """A driver that hangs is left for the reader to notice."""
    quiet = subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-I", "-S", "-c", _CODE, stdin=quiet, stdout=quiet, stderr=quiet
    )
    try:
        return await asyncio.wait_for(process.wait(), deadline_secs) != 0
    except TimeoutError:
        return False
    finally:
        with suppress(ProcessLookupError):
            process.kill()
