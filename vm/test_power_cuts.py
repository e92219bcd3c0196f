"""Twenty power cuts while jobs are submitted, started and ended."""

import json
import random
from collections import Counter

from tests.support.lab import until

CUTS = 20
RESTARTED = "the machine was restarted while it ran"
# The journal is synced, so that it is evidence after a cut. The job's own log is left to the queue.
JOB = 'echo $GFLOW_JOB_ID >> /var/journal; sync /var/journal; sleep 0.$((RANDOM % 5)); echo "done $GFLOW_JOB_ID"'


def submit(server, requeue):
    job = {"command": JOB, "gpus": 1, "requeue": requeue, "environment": {"PATH": "/usr/bin"}}
    server.write("/run/request", json.dumps({"job": job, "tasks": [{}] * 6}))
    post = "curl --silent --fail --json @/run/request http://127.0.0.1:59000/submissions"
    return {new["id"]: requeue for new in json.loads(server.run(post))["jobs"]}


def test_no_accepted_job_is_lost_or_run_twice_and_finished_jobs_keep_their_logs(server, capsys):
    chance, accepted = random.Random(1), {}
    for _ in range(CUTS):
        server.get("/health")
        for _ in range(chance.randint(3, 6)):
            accepted |= submit(server, requeue=chance.random() < 0.5)
        server.until_state(max(accepted) - chance.randint(8, 14), "Running", "Finished")
        server.cut_power()
        server.boot()
    until(lambda: not server.get("/jobs?state=Queued,Running"), "the queue to empty", 600)

    jobs, starts = server.jobs(), Counter(map(int, server.run("tr -d '\\0' < /var/journal").split()))
    logs = server.run("cat /var/lib/gflow/logs/[0-9]*.log")
    assert jobs.keys() == accepted.keys()
    for job_id, job in jobs.items():
        assert starts[job_id] <= 1 + job["restarts"], job
        assert accepted[job_id] or not job["restarts"], job
        if job["state"] == "Finished":
            assert f"done {job_id}\n" in logs, job
        else:
            assert (job["state"], job["detail"], accepted[job_id]) == ("Failed", RESTARTED, False)
    failed, requeued = (
        sum(map(test, jobs.values())) for test in (lambda j: j["state"] == "Failed", lambda j: j["restarts"])
    )
    assert min(failed, requeued) > 0, "no cut met a running job"
    with capsys.disabled():
        print(f"{CUTS} cuts, {len(jobs)} jobs: {failed} failed as interrupted, and {requeued} runs were requeued")
