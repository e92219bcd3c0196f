"""gctl set-limit, drain and resume: how many jobs may start."""

import re
from argparse import Namespace

from gflow.client.client import ApiClient
from gflow.model.errors import Invalid, NotFound
from gflow.model.text.references import parse_reference
from gflow.model.text.units import plural

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client import wire


_UUID = r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"


def _group_of(client: ApiClient, text: str) -> tuple[str, str]:
    """The group, and the line that says how it was found."""
    if re.fullmatch(_UUID, text.lower()):
        return text.lower(), ""
    try:
        reference = parse_reference(text)
    except Invalid:
        reference = None
    if reference is None or reference.first != reference.last:
        raise Invalid(f"{text!r} names no job or group; use one job id, @, sweep:ID or a group's UUID")
    jobs = client.jobs(id=text, limit=1)
    if not jobs:
        raise NotFound(f"Job {reference.first} not found; gqueue -a lists your jobs")
    job_id, group = jobs[0]["id"], jobs[0]["group_id"]
    if group is None:
        raise Invalid(f"Job {job_id} is not part of a group; gbatch --max-concurrent makes an array or sweep one")
    return group, f"Found job {job_id} in group '{group}'\n"


def set_limit(client: ApiClient, options: Namespace) -> None:
    group, found = _group_of(client, options.group.strip())
    try:
        reply: wire.GroupLimited = client.call(
            "POST", f"/groups/{group}/max-concurrency", {"max_concurrent": options.limit}
        )
    except NotFound as error:
        raise NotFound(f"{error}; a limit needs a group with jobs that wait or run") from None
    print(
        f"{found}Updated max_concurrency to {options.limit} for group '{reply['group_id']}'"
        f" ({reply['updated_jobs']} jobs affected)"
    )


def drain(client: ApiClient, options: Namespace) -> None:
    reply: wire.Draining = client.call("POST", "/drain")
    running = reply["running_jobs"]
    print(f"Draining: no job starts until gctl resume. {plural(running, 'job')} still running.")


def resume(client: ApiClient, options: Namespace) -> None:
    client.call("POST", "/resume")
    print("Resumed: queued jobs may start.")
