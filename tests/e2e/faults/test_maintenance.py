"""Backing up, restoring and pruning."""

import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gflow.store.database import Store
from tests.support.lab import until


def prune(queue, *options, age="0s"):
    return queue.out("gctl", "prune", "--older-than", age, *options)


def restart(queue):
    queue.run("gflowd", "restart")


def finished(queue, *arguments, **settings):
    job_id = queue.submit(*arguments, **settings)
    queue.ended(job_id)
    return job_id


def project(queue):
    for name, text in {".gitignore": "data/\n", "a.py": "a", "b.py": "b", "lib/c.py": "c", "data/set": "set"}.items():
        (queue.work / name).parent.mkdir(exist_ok=True)
        (queue.work / name).write_text(text)
    subprocess.run(["git", "init", "-q", queue.work], check=True)


def snapshot_of(queue, job_id):
    return queue.state / "snapshots" / os.path.basename(queue.job(job_id)["snapshot"]["path"])


def tree(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def test_a_backup_is_whole_and_private_and_replaces_nothing_unasked(queue):
    finished(queue, "true")
    name = os.fsdecode(b"caf\xe9 1.db")
    assert queue.out("gctl", "backup", name).startswith("Backed up 1 job to caf\\xe9 1.db")
    copy = queue.work / name
    assert (os.listdir(queue.work), copy.stat().st_mode & 0o777) == ([name], 0o600)
    before = copy.read_bytes()
    finished(queue, "true")
    assert "--force" in queue.refused("gctl", "backup", name)
    assert copy.read_bytes() == before
    queue.run("gctl", "backup", "--force", name)
    with closing(sqlite3.connect(copy)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("PRAGMA journal_mode").fetchall() == [("delete",)]
        assert database.execute("SELECT id, state FROM jobs").fetchall() == [(1, "Finished"), (2, "Finished")]

    (queue.work / "link").symlink_to(queue.state / "gflow.db")
    for own in (queue.state / "gflow.db", queue.state / "gflow.db-wal", "link"):
        assert "the daemon's own files" in queue.refused("gctl", "backup", "--force", own)
    assert "not a regular file" in queue.refused("gctl", "backup", "--force", queue.root / "home")
    assert "No such file or directory" in queue.refused("gctl", "backup", "nowhere/copy.db")
    assert queue.http("POST", "/backup", {"path": "relative.db"})[0] == 400
    live = sqlite3.connect(queue.state / "gflow.db", timeout=0)
    with closing(live), pytest.raises(sqlite3.OperationalError, match="locked"):
        live.execute("SELECT 1 FROM jobs")


def test_a_restore_runs_nothing_twice_and_reuses_no_id(queue):
    finished(queue, "echo", "first")
    running = queue.blocker("-g", "2")
    queue.until_state(running, "Running")
    ran_since = queue.submit("-g", "1", "--output", "out", "echo ran >> count")
    never_ran = queue.submit("--begin", "now+1h", "true")
    queue.run("gctl", "backup", "copy.db")
    queue.unblock(running)
    queue.ended(ran_since)
    later = queue.blocker()
    until(lambda: "main" in "".join(path.read_text() for path in queue.state.glob(f"runs/{later}.*.record")))
    queue.submit("--hold", "true")

    assert "gflowd stop" in queue.refused("gflowd", "restore", "copy.db")
    queue.run("gflowd", "stop")
    report = queue.out("gflowd", "restore", "copy.db")
    for line in (
        "Restored 4 jobs",
        f"Failed as lost: {running}\n",
        f"have since started or ended, now held: {ran_since}\n",
        f"have not started since, now held: {never_ran}\n",
        "forgotten: 5-6\n",
        f"Job {later} still runs",
    ):
        assert line in report
    assert len(list(queue.state.glob("gflow.db.replaced.*"))) == 1
    assert (queue.state / "gflow.db").stat().st_mode & 0o777 == 0o600

    queue.run("gflowd", "start")
    assert queue.states() == {1: "Finished", 2: "Failed", 3: "Hold", 4: "Hold"}
    assert "its result is lost" in queue.job(running)["detail"]
    assert queue.get("/status")["draining"]
    queue.run("gctl", "resume")
    assert finished(queue, "true") == 7
    assert (queue.work / "count").read_text() == "ran\n"
    assert queue.out("gjob", "log", "1") == "first\n"


def test_a_damaged_database_is_replaced_and_a_damaged_backup_is_refused(queue):
    queue.run("gctl", "drain")
    queue.submit("--array", "1-2", "true")
    queue.run("gctl", "backup", "copy.db")
    queue.run("gjob", "hold", "2")
    queue.run("gctl", "resume")
    finished(queue, "true")
    queue.ended(1)
    queue.run("gflowd", "stop")
    database = queue.state / "gflow.db"
    whole, before = (queue.work / "copy.db").read_bytes(), database.read_bytes()
    for content in (whole[: len(whole) // 2], b"text", b""):
        (queue.work / "bad.db").write_bytes(content)
        assert "not a whole backup" in queue.refused("gflowd", "restore", "bad.db")
    assert "own database" in queue.refused("gflowd", "restore", database)
    assert database.read_bytes() == before

    database.write_bytes(b"damaged" * 1000)
    report = queue.out("gflowd", "restore", "copy.db")
    assert "have since started or ended, now held: 1\n" in report
    assert "may have run, now held: 2\n" in report
    queue.run("gflowd", "start")
    queue.run("gjob", "release", "2")
    queue.run("gctl", "resume")
    assert queue.ended(2)["state"] == "Finished"
    assert queue.submit("true") == 4


def answer_to(queue, token):
    return queue.http("GET", "/whoami", None, {"Authorization": f"Bearer {token}"})[0]


def gpu_secs(queue):
    """That budgets count for u1, and that fair share does. It stops the daemon."""
    queue.run("gflowd", "stop")
    with closing(Store(str(queue.state / "gflow.db"))) as store:
        return store.gpu_secs_held(0, 2**40)["u1", None], store.usage()["u1"].gpu_seconds


def test_a_restore_undoes_no_decision_and_gives_back_no_gpu_time(queue):
    revoked = queue.out("gctl", "token", "create").strip()
    finished(queue, "-g", "1", "sleep 0.1")
    running = queue.blocker("-g", "1", "--shared", "--gpu-memory", "1G")
    queue.until_state(running, "Running")
    queue.run("gctl", "backup", "copy.db")
    finished(queue, "-g", "1", "--shared", "--gpu-memory", "1G", "sleep 0.1")
    queue.unblock(running)
    queue.ended(running)
    prune(queue)
    finished(queue, "-g", "2", "sleep 0.1")
    queue.run("gctl", "token", "revoke", 1)
    newer = queue.out("gctl", "token", "create").strip()
    queue.run("gctl", "gpu", "drain", 1, "--reason", "a loud fan")
    queue.run("gctl", "quota", "set", "--user", "u1", "--gpu-hours", "0.00005", "--per", "month")
    queue.run("gctl", "reserve", "create", "--user", "u2", "--gpus", 1, "--start", "now+9d", "--duration", "1h")
    reservations, used = queue.get("/reservations"), gpu_secs(queue)

    for _ in range(2):  # nothing is counted twice
        assert "are kept as they were" in queue.out("gflowd", "restore", "copy.db")
        assert gpu_secs(queue) == pytest.approx(used, abs=0.01)
    queue.run("gflowd", "start")
    assert (answer_to(queue, revoked), answer_to(queue, newer)) == (401, 200)
    assert (queue.get("/reservations"), queue.get("/status")["draining"]) == (reservations, True)
    queue.run("gctl", "resume")
    assert "a loud fan" in queue.out("ginfo")
    assert "GPU-hours" in queue.out("gjob", "why", queue.submit("-g", "1", "true"))


@pytest.mark.parametrize("fate", ["damaged", "removed", "begun anew"])
def test_a_restore_revokes_all_tokens_if_it_cannot_know_which_were(queue, fate):
    token, database = queue.out("gctl", "token", "create").strip(), queue.state / "gflow.db"
    queue.run("gctl", "gpu", "drain", 1, "--reason", "a loud fan")
    queue.run("gflowd", "stop")
    database.rename(queue.work / "copy.db")
    if fate == "damaged":
        database.write_bytes(b"damaged" * 1000)
    elif fate == "begun anew":
        queue.run("gflowd", "start")
        queue.run("gflowd", "stop")
    assert "all tokens are revoked" in queue.out("gflowd", "restore", "copy.db")
    queue.run("gflowd", "start")
    assert (answer_to(queue, token), "a loud fan" in queue.out("ginfo")) == (401, True)


def test_a_backup_that_is_put_in_place_by_hand_starts_nothing(queue):
    queue.until_state(queue.blocker("-g", "2", "--max-retries", "1"), "Running")
    queue.submit("-g", "1", "true")
    queue.run("gctl", "backup", "copy.db")
    queue.run("gflowd", "stop")
    shutil.copy(queue.work / "copy.db", queue.state / "gflow.db")
    queue.run("gflowd", "start")
    assert queue.states() == {1: "Failed", 2: "Hold"}


def test_prune_removes_old_jobs_with_their_logs_and_secrets_and_keeps_their_ids(queue):
    secret = "s3cr3t-" * 4
    finished(queue, "echo", "one", env={"TOKEN": secret})
    own_output = queue.state / "logs" / "2.log"
    finished(queue, "--output", own_output, "echo", "two")
    assert prune(queue, age="1h").startswith("Removed 0 jobs")
    assert prune(queue, "--dry-run").startswith("Would remove 2 jobs, 1 log and 0 snapshots")
    assert (len(queue.states()), queue.log(1)) == (2, "one\n")

    def holds_secret():
        return any(secret.encode() in path.read_bytes() for path in queue.state.glob("gflow.db*"))

    assert holds_secret()
    assert prune(queue).startswith("Removed 2 jobs, 1 log and 0 snapshots")
    assert (queue.states(), queue.log(1), own_output.read_text()) == ({}, "", "two\n")
    assert not holds_secret()
    assert queue.output(queue.submit("echo", "three")) == "three\n"
    assert queue.job(3)["command"] == "echo three"  # its spec has the row id of a removed one
    prune(queue)
    restart(queue)
    assert queue.submit("true") == 4
    assert "with units" in queue.refused("gctl", "prune", "--older-than", "30")
    assert queue.http("POST", "/prune", {"older_than_secs": 0, "dryrun": True})[0] == 422


def test_prune_keeps_what_live_jobs_need(queue):
    unrelated = finished(queue, "true")
    parent = finished(queue, "true")
    sweep = queue.submit("--array", "0-1", "exit $GFLOW_ARRAY_TASK_ID")
    queue.ended(sweep)
    queue.ended(sweep + 1)
    attempt = finished(queue, "--max-retries", "1", "--retry-delay", "1h", "false")
    gate = queue.submit("--hold", "true")
    after_job = queue.submit("--depends-on", f"{parent},{gate}", "printenv", "KEPT", env={"KEPT": "yes"})
    after_sweep = queue.submit("--depends-on", f"afternotok:sweep:{sweep},afterok:{gate}", "true")
    before = queue.states()

    report = prune(queue)
    assert report.startswith("Removed 1 job,")
    assert "Kept 3 old jobs" in report
    assert before.keys() - queue.states().keys() == {unrelated}
    assert queue.job(attempt)["state"] == "Failed"
    restart(queue)
    queue.run("gjob", "release", gate)
    assert queue.output(after_job) == "yes\n"
    assert queue.ended(after_sweep)["state"] == "Finished"


def test_submissions_during_a_prune_keep_their_dependencies_or_are_refused(queue):
    def submit(**job):
        return queue.http(
            "POST", "/submissions", {"job": {"command": "true", "run_dir": "/", "submitted_by": "u"} | job}
        )

    queue.run("gctl", "drain")
    for _ in range(8):
        queue.submit("--array", "1-1500", "true")
    queue.run("gcancel", "1-12000")
    accepted = []
    with ThreadPoolExecutor() as pool:
        pruning = pool.submit(queue.http, "POST", "/prune", {"older_than_secs": 0})
        until(lambda: queue.http("GET", "/jobs/1")[0] == 404, "the prune to begin")
        for old in (12000, 10000, 8000, 6000, 4000, 2000, 1):
            status, reply = submit(dependencies=[f"afterany:{old}"])
            assert status < 300 or "does not exist" in reply["error"], reply
            accepted += [old] * (status < 300)
        assert pruning.result()[0] == 200
    assert 1 not in accepted
    assert all(queue.job(old)["state"] == "Cancelled" for old in accepted)


def test_prune_takes_from_a_snapshot_only_what_was_copied(queue):
    project(queue)
    outside = queue.root / "outside"
    outside.mkdir()
    (outside / "c.py").write_text("c")
    clean = snapshot_of(queue, finished(queue, "--snapshot", "echo new > data/new"))
    work = f"cp -p a.py was; printf x > a.py; touch -r was a.py; mv was result; rm -r lib; ln -s {outside} lib"
    used = snapshot_of(queue, finished(queue, "--snapshot", work))
    unlisted = snapshot_of(queue, finished(queue, "--snapshot", "true"))
    unlisted.with_name(unlisted.name + ".manifest").unlink()
    borrowed = snapshot_of(queue, finished(queue, "--snapshot", "true"))
    queue.submit("--hold", "true", cwd=borrowed / "lib")
    waiting = snapshot_of(queue, queue.submit("--snapshot", "--hold", "true"))
    before, whole = tree(queue.state / "snapshots"), tree(waiting)

    dry = prune(queue, "--dry-run")
    assert tree(queue.state / "snapshots") == before
    report = prune(queue)
    assert report == dry.replace("Would remove", "Removed").replace("Would keep", "Kept")
    assert report.startswith("Removed 4 jobs, 4 logs and 1 snapshot ")
    assert f"Kept {used}: a job made or changed files there, such as a.py, lib, result\n" in report
    assert f"Kept {unlisted}: what was copied there is unknown\n" in report
    assert not list(clean.parent.glob(f"{clean.name}*"))
    assert sorted(os.listdir(used)) == ["a.py", "lib", "result"]
    assert tree(unlisted) == tree(borrowed) == tree(waiting) == whole
    assert (tree(outside), tree(queue.work / "data")) == (["c.py"], ["new", "set"])


def test_prune_leaves_a_snapshot_elsewhere_and_clears_one_that_was_never_submitted(queue):
    project(queue)
    moved = snapshot_of(queue, finished(queue, "--snapshot", "true"))
    elsewhere = moved.rename(queue.root / "elsewhere")
    moved.symlink_to(elsewhere)
    whole = tree(elsewhere)
    for name, age in (("old", 2 * 86400), ("new", 60)):
        (moved.parent / name).mkdir()
        manifest = moved.parent / f"{name}.manifest"
        manifest.write_text("{}")
        os.utime(manifest, (0, manifest.stat().st_mtime - age))
    prune(queue)
    assert tree(elsewhere) == whole
    assert set(os.listdir(moved.parent)) == {moved.name, "new", "new.manifest"}
