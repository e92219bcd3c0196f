"""gjob log, attach and wait: keeping an eye on jobs."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable

from gflow.client.client import Client
from gflow.model.references import parse_references

_LINES_ON_ATTACH = 50


def _copy(chunks: Iterable[bytes]) -> int:
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    return 0


def log(client: Client, options: Namespace) -> int:
    return _copy(client.log(client.job(options.ids)["id"], options.first, options.last, options.follow))


def attach(client: Client, options: Namespace) -> int:
    from gflow.cli import tmux

    job = client.job(options.ids)
    name = job["run_name"]
    if client.call("GET", "/status")["executor"] == "tmux" and tmux.await_session(name, job["state"] == "Running"):
        print(f"Attaching to tmux session '{name}' for job {job['id']}...", flush=True)
        os.execvp("tmux", ["tmux", "switch-client" if os.environ.get("TMUX") else "attach-session", "-t", f"={name}"])
    print(f"Job {job['id']} has no tmux session; following its log. Ctrl-C leaves the job as it is.", file=sys.stderr)
    return _copy(client.log(job["id"], last=_LINES_ON_ATTACH, follow=True))


def wait(client: Client, options: Namespace) -> int:
    from gflow.cli.waiting import wait_for

    parse_references(options.ids)
    return wait_for(client, options.ids)
