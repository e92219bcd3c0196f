"""gcancel: cancel jobs."""

from __future__ import annotations

import sys
from argparse import SUPPRESS
from collections.abc import Sequence

from gflow.cli import program
from gflow.cli.parser import Parser, integer
from gflow.cli.selecting import jobs_named
from gflow.client.client import ApiClient
from gflow.model.states import LIVE, WAITING
from gflow.model.text.references import format_ids


def _parser() -> Parser:
    parser = Parser("gcancel", description="Cancel jobs. A running job gets TERM, and KILL after its grace time.")
    parser.add_common()
    parser.add_argument("ids", nargs="*", metavar="IDS", help="such as 7, 1-3,5, @ or sweep:12")
    parser.add_argument("--dry-run", action="store_true", help="show what would be cancelled, and what depends on it")
    parser.add_argument("--cancel", "--kill", action="store_true", help=SUPPRESS)
    parser.add_argument("--finish", type=integer(), help=SUPPRESS)
    parser.add_argument("--fail", type=integer(), help=SUPPRESS)
    return parser


def _dry_run(client: ApiClient, ids: str) -> int:
    jobs, code = jobs_named(client, ids)
    dependents: dict[str, list[str]] = {}
    for job in client.jobs(state=",".join(WAITING)):
        is_blocked_by_one = len(job["dependencies"]) == 1 or job["dependency_mode"] != "Any"
        for dependency in job["dependencies"] if is_blocked_by_one else ():
            dependents.setdefault(dependency, []).append(f"{job['id']}\t{job['state']}\tblocked")
    for job in jobs:
        print(f"{job['id']}\t{job['state']}\t{'ok' if job['state'] in LIVE else 'invalid'}")
        for target in (str(job["id"]), f"sweep:{job['sweep']}") if job["state"] in LIVE else ():
            sys.stdout.writelines(f"{line}\t{job['id']}\n" for line in dependents.pop(target, ()))
    return code


def main(words: Sequence[str] | None = None) -> int:
    parser = _parser()

    def body(words: list[str]) -> int:
        options = parser.parse_intermixed_args(words)
        client = program.client_for(options)
        for verb in ("finish", "fail"):
            if (job_id := getattr(options, verb)) is not None:
                client.call("POST", f"/jobs/{job_id}/{verb}")
                return 0
        if not options.ids:
            parser.error("name the jobs to cancel, such as 7, 1-3 or @")
        if options.dry_run:
            return _dry_run(client, ",".join(options.ids))
        reply = client.act("cancel", ",".join(options.ids))
        code = program.report_action(reply, "Job {} cancelled.".format)
        if reply["stopping"]:
            program.warn(
                [f"{format_ids(reply['stopping'])} still running after TERM; KILL follows after the grace time"]
            )
        return code

    return program.run(parser, words, body)
