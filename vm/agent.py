"""Runs in the guest, as root and outside any login. Takes one JSON request a line from the host, and answers it."""

import json
import os
import subprocess
import tempfile
import threading
import time
from contextlib import suppress

PORT = os.open("/dev/virtio-ports/agent", os.O_RDWR)
ONE_WRITER = threading.Lock()


def serve(number: int, script: str) -> None:
    with tempfile.TemporaryFile(dir="/run") as output:  # a pipe would wait for whatever the script leaves running
        command = ["bash", "-ec", script]
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/root")
        output.seek(0)
        reply = {"number": number, "code": code, "output": output.read().decode(errors="replace")}
    unsent = b"\n" + json.dumps(reply).encode() + b"\n"
    with ONE_WRITER:
        while unsent:
            unsent = unsent[os.write(PORT, unsent) :]


def main() -> None:
    pending = b""
    while True:
        if not (data := os.read(PORT, 1 << 16)):  # the host is not connected
            time.sleep(0.1)
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # the start of the first may have been lost
                threading.Thread(target=serve, kwargs=json.loads(line)).start()


main()
