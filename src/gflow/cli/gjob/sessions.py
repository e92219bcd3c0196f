"""gjob close-sessions."""

import sys
from argparse import Namespace

from gflow.cli import tmux
from gflow.client.client import ApiClient
from gflow.model.states import ENDED, State
from gflow.model.text.encoding import printable


def _wanted(client: ApiClient, options: Namespace, open_now: set[str]) -> set[str]:
    if options.all:
        running = {job["run_name"] for job in client.jobs(state=State.RUNNING)}
        return {name for name in open_now if name.startswith("gjob-")} - running
    if options.jobs is None and options.state is None and options.pattern is None:
        print("No sessions were closed; choose some with --jobs, --state, --pattern or --all.", file=sys.stderr)
        return set()
    jobs = client.jobs(id=options.jobs, state=",".join(options.state or ENDED))
    return {job["run_name"] for job in jobs if job["started_at"] and (options.pattern or "") in job["run_name"]}


def close(client: ApiClient, options: Namespace) -> int:
    open_now = tmux.session_names()
    wanted = _wanted(client, options, open_now)
    closed = [name for name in sorted(wanted & open_now) if tmux.close_session(name)]
    failed = len(wanted & open_now) - len(closed)
    sys.stdout.writelines(f"{printable(name)}\n" for name in closed)
    sys.stdout.flush()
    summary = f"Closed={len(closed)} AlreadyClosed={len(wanted - open_now)} Failed={failed}"
    print(f"gjob close-sessions: {summary}", file=sys.stderr)
    return 1 if failed else 0
