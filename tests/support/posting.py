"""Submitting over HTTP, which is quicker than a command and takes any name."""


def post(lab, command="sleep 600", tasks=None, **fields):
    """The id of the first job."""
    job = {"command": command, "submitted_by": "u1", "run_dir": str(lab.work), **fields}
    status, reply = lab.http("POST", "/submissions", {"job": job, "tasks": tasks})
    assert status == 201, reply
    return reply["jobs"][0]["id"]
