"""The SSH command by which another machine reaches a port of this one."""

import os
import pwd
import shlex
import socket


def _account() -> str:
    """The one to log in to. USER is only the name that jobs are counted under."""
    try:
        return f"{pwd.getpwuid(os.geteuid()).pw_name}@"
    except KeyError:
        return ""


def tunnel_command(local_port: int, address: str) -> str:
    """Inside an SSH session it names the address and port by which that came, since they are known to work."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    host, port = words[2:] if len(words) == 4 else (socket.gethostname(), "22")
    destination = [*(() if port == "22" else ("-p", port)), f"{_account()}{host}"]
    return shlex.join(["ssh", "-N", "-L", f"{local_port}:{address}", *destination])
