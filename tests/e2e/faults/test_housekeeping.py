"""What the daemon does for its disk by itself."""

import os
import re
import sqlite3
from contextlib import closing

import pytest

from tests.support.lab import until
from tests.support.receivers import Receiver
from tests.support.server import Server


def test_old_logs_and_then_old_jobs_go_but_not_those_of_live_jobs(queue):
    ended, live = queue.submit("echo old"), queue.submit("echo new; sleep 600")
    queue.ended(ended)
    queue.until_logged(live, "new")
    queue.run("gflowd", "stop")
    queue.start('retention.logs = "0s"')
    until(lambda: not (queue.state / "logs" / f"{ended}.log").exists(), "the old log to go")
    assert (queue.states(), queue.log(live)) == ({ended: "Finished", live: "Running"}, "new\n")
    queue.run("gflowd", "stop")
    queue.start('retention.jobs = "0s"')
    until(lambda: queue.states() == {live: "Running"}, "the old job to go")


def test_a_few_backups_are_kept_and_other_files_are_left_alone(lab):
    (directory := lab.root / "copies").mkdir()
    (directory / "gflow-mine.db").touch()
    lab.start(f'backup.every = "1s"\nbackup.dir = "{directory}"\nbackup.keep = 2')
    lab.submit("--hold", "true")
    first = until(lambda: next(directory.glob("gflow-2*.db"), None), "a backup")
    until(lambda: not first.exists(), "the first to be replaced")
    lab.run("gflowd", "stop")
    *_, newest = copies = sorted(directory.glob("gflow-2*.db"))
    assert (len(copies) in (2, 3), (directory / "gflow-mine.db").exists()) == (True, True)
    with closing(sqlite3.connect(newest)) as copy:
        assert copy.execute("SELECT count(*) FROM jobs").fetchone() == (1,)


def test_a_backup_from_the_future_neither_delays_nor_displaces_the_next(lab):
    (directory := lab.root / "copies").mkdir()
    old, future = directory / "gflow-20000101T000000Z.db", directory / "gflow-29990101T000000Z.db"
    for path in (old, future):
        path.touch()
        os.utime(path, (2**32, 2**32))
    lab.start(f'backup.every = "1d"\nbackup.dir = "{directory}"\nbackup.keep = 1')
    until(lambda: not old.exists(), "a new backup to replace the old one")
    new, last = sorted(directory.iterdir())
    assert (new.stat().st_size > 0, last) == (True, future)


def test_a_backup_that_fails_is_notified(lab):
    with closing(Receiver()) as hook:
        webhook = f'[notifications]\nenabled = true\n[[notifications.webhooks]]\nurl = "{hook.url}"'
        lab.start(f'backup.every = "1d"\nbackup.dir = "/dev/null/x"\n{webhook}\nevents = ["disk_problem"]')
        assert "/dev/null/x failed" in until(lambda: hook.posts, "a notification")[0].body["warning"]["text"]


@pytest.mark.parametrize(("megabytes", "status", "verdict"), [(500, "ok", "warning"), (40, "low_space", "problem")])
def test_little_space_is_told_by_health_doctor_and_a_notification(megabytes, status, verdict):
    small_disk = ("mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=755", "none", "/var/lib")
    with closing(Receiver()) as hook, closing(Server([small_disk])) as server:
        server.start(f'[notifications]\nenabled = true\n[[notifications.webhooks]]\nurl = "{hook.url}"')
        warning = hook.wait("disk_problem")["warning"]
        assert warning["kind"] == "low_space"
        assert re.match(r"Only [0-9]+ MiB are free at /var/lib/gflow, .* gctl prune", warning["text"])
        health = server.get("/health")
        assert (health["status"], "MiB are free at /var/lib/gflow" in health["detail"]) == (status, True)
        line = next(line for line in server.out("gflow", "doctor", code=None).splitlines() if "MiB free" in line)
        assert (verdict in line, "gctl prune" in line) == (True, True)
        assert server.ended(server.submit("true"))["state"] == "Finished"
        assert len(hook.bodies("disk_problem")) == 1


def test_an_age_without_a_unit_and_a_backup_without_a_place_are_refused(lab):
    for setting, complaint in (
        ('retention.jobs = "90"', "with units"),
        ('retention.jobs = "1M"', "minutes or months"),
        ('backup.every = "1d"', "needs backup.dir"),
    ):
        lab.configure(setting)
        assert complaint in lab.refused("gflowd", "start")


def test_a_backup_that_fails_shows_in_health_and_doctor(lab):
    (lab.root / "file").touch()
    lab.start(f'backup.every = "1d"\nbackup.dir = "{lab.root}/file/copies"')
    assert "the backup to" in until(lambda: lab.get("/health").get("detail"), "the failure")
    assert "see backup.dir" in lab.run("gflow", "doctor", code=1).stdout
