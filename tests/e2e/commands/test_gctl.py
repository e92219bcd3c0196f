import os
import time
from datetime import datetime

import pytest

from tests.support.lab import Lab, seconds, until
from tests.support.nvml import Nvml

BERLIN = {"TZ": "Europe/Berlin"}
CREATE = ("gctl", "reserve", "create", "--user", "u2")


def reserve(lab, start, duration="1h", *options, **settings):
    """The new reservation, as the daemon has it."""
    options = options if "--gpu-spec" in options else ("--gpus", "1", *options)
    text = lab.out(*CREATE, "--start", start, "--duration", duration, *options, **settings)
    heading, _, number = text.partition("=")
    assert heading == "Reservation created successfully.\n  ReservationID"
    return lab.get(f"/reservations/{int(number)}")


def unix(text):
    return datetime.fromisoformat(text).timestamp()


def test_allowed_gpus(queue):
    assert queue.out("gctl", "set-gpus", "1") == "GPU restriction updated: only GPUs [1] will be used\n"
    assert queue.until_state(queue.submit("-g1", "sleep", "600"), "Running")["gpu_ids"] == [1]
    assert queue.out("gctl", "show-gpus") == "0\tavailable\trestricted\n1\tin_use\n"
    assert queue.out("gctl", "set-gpus", "all") == "GPU restriction removed: all GPUs are now available\n"
    assert queue.out("gctl", "show-gpus") == "0\tavailable\n1\tin_use\n"


def test_ignoring_a_process(lab):
    nvml, pid = Nvml(lab.root / "nvml"), os.getpid()
    nvml.gpu(1, compute={pid: 100})
    lab.start(gpus=None, env=nvml.env)
    process = ("--gpu", "1", "--pid", pid)
    assert lab.out("gctl", "show-gpus") == f"0\tavailable\n1\tin_use\tunmanaged(pid={pid})\n"
    result = lab.run("gctl", "gpu-process", "ignore", *process)
    assert result.stdout == f"Ignoring GPU process PID {pid} on GPU 1\n"
    assert result.stderr.startswith("Warning: ")
    assert lab.out("gctl", "gpu-process", "list") == f"gpu=1\tpid={pid}\n"
    assert lab.out("gctl", "show-gpus").endswith(f"1\tavailable\tmanual_ignore(gpu=1,pid={pid})\n")
    assert lab.out("gctl", "gpu-process", "unignore", *process) == (
        f"Removed GPU process ignore override for PID {pid} on GPU 1\n"
    )
    assert lab.out("gctl", "gpu-process", "list") == "No ignored GPU processes\n"


def test_drain_and_resume(queue):
    queue.until_state(queue.submit("sleep", "600"), "Running")
    assert queue.out("gctl", "drain") == "Draining: no job starts until gctl resume. 1 job still running.\n"
    job = queue.submit("true")
    assert queue.job(job)["waiting_for"] == "drain"
    assert queue.out("gctl", "resume") == "Resumed: queued jobs may start.\n"
    queue.until_state(job, "Finished")


def test_set_limit(queue):
    alone = queue.submit("--hold", "true")
    first = queue.submit("--array", "1-3", "--max-concurrent", "1", "--hold", "true")
    group = queue.job(first)["group_id"]
    for limit, (name, found) in enumerate((("3", 3), ("@", 4), ("sweep:3", 2), (group.upper(), None))):
        assert queue.out("gctl", "set-limit", name, limit) == (
            f"Found job {found} in group '{group}'\n" * bool(found)
            + f"Updated max_concurrency to {limit} for group '{group}' (3 jobs affected)\n"
        )
        assert queue.job(first)["max_concurrent"] == limit
    assert "Job 1 is not part of a group" in queue.refused("gctl", "set-limit", alone, "2")


def test_quotas(lab):
    def quota(*words):
        return lab.out("gctl", "quota", *words)

    lab.start()
    lab.until_state(lab.submit("-g2", "-P", "vis", "sleep", "600"), "Running")
    assert quota("set", "--default-user", "--max-running-gpus", "6", "--max-queued-jobs", "9") == (
        "Updated default_user quota\n  max_running_gpus = 6\n  max_queued_jobs  = 9\n"
    )
    assert quota("set", "--user", "u1", "--max-queued-jobs", "unlimited") == (
        "Updated user quota 'u1'\n  max_queued_jobs  = unlimited\n"
    )
    quota("set", "--project", "vis", "--max-running-jobs", "0")
    assert quota("list").splitlines() == [
        "SCOPE           NAME                  JOBS      GPUS    QUEUED",
        "user            u1                     1/-       2/6       0/-",
        "project         vis                    1/0       2/-       0/-",
        "default_user    *                        -         6         9",
        "default_project *                        -         -         -",
        "",
        "Cells are used/limit; `-` means unlimited. Fallback rows show the limit only.",
    ]
    assert quota("remove", "--user", "u1") == "Removed user quota override 'u1'\n"
    assert quota("remove", "--default-user") == "Removed default_user quota override\n"

    odd, shown = "a&name=b#\x1b[2J and then some", r"a&name=b#\x1b[2J and then some"
    assert shown in quota("set", "--user", odd, "--max-running-jobs", "1")
    rows = quota("list").splitlines()[:-2]
    assert shown in rows[1]
    assert len(set(map(len, rows))) == 1
    assert quota("remove", "--user", odd) == f"Removed user quota override '{shown}'\n"
    assert list(lab.get("/quotas")["overrides"]) == ["projects"]


def test_a_reservations_life(queue):
    assert queue.out("gctl", "reserve", "list") == "No reservations found.\n"
    queue.until_state(queue.submit("-g1", "sleep", "600"), "Running")
    reserve(queue, "2099-01-05 10:07", "1d12h30m")
    before = time.time()
    result = queue.run(*CREATE[:-1], "u\x1b&3", "--gpu-spec", "0-1", "--start", "now", "--duration", "90m")
    assert result.stderr == "Warning: job 1 of u1 may still run on these GPUs; it is not stopped\n"
    active = queue.get("/reservations/2")
    assert before <= seconds(active["start_time"]) <= time.time()
    assert (active["status"], seconds(active["duration"])) == ("Active", 5400)

    heading, first, second = queue.out("gctl", "reserve", "list").splitlines()
    assert heading == " ID   USER      GPUS   START                 END                   STATUS  "
    assert first == " 1    u2        1      2099-01-05 10:07:00   2099-01-06 22:37:00   Pending "
    assert second.startswith(r" 2    u\x1b&3   0,1 ")
    for options, expected in ((["--active"], "2"), (["--status", "Pending"], "1"), (["--user", "u\x1b&3"], "2")):
        assert [row.split()[0] for row in queue.out("gctl", "reserve", "list", *options).splitlines()[1:]] == [expected]
    assert queue.out("gctl", "reserve", "get", "1", env=BERLIN).splitlines()[:-1] == [
        "Reservation Details:",
        "  ID=1",
        "  User=u2",
        "  GPUCount=1",
        "  StartTime=2099-01-05 11:07:00 CET",
        "  EndTime=2099-01-06 23:37:00 CET",
        "  Duration=36h 30m",
        "  Status=Pending",
    ]
    assert "  User=u\\x1b&3\n  GPUIndices=0,1\n" in queue.out("gctl", "reserve", "get", "2")
    assert "already reserved" in queue.refused(*CREATE, "--gpu-spec", "1", "--start", "+10m", "--duration", "2d")
    assert queue.out("gctl", "reserve", "cancel", "2") == "Reservation 2 cancelled successfully.\n"
    assert "already cancelled" in queue.refused("gctl", "reserve", "cancel", "2")


def test_the_zone_is_the_flags_or_the_configs_or_the_local_one(queue):
    def start(*arguments):
        return seconds(reserve(queue, *arguments, env=BERLIN)["start_time"])

    assert start("2099-01-05 10:00") == unix("2099-01-05T10:00+01:00")
    assert start("2099-07-05 10:00") == unix("2099-07-05T10:00+02:00")
    assert start("2099-10-25T02:30+01:00") == unix("2099-10-25T01:30Z")
    queue.configure('timezone = "Asia/Kolkata"')
    assert start("2099-01-06 10:00") == unix("2099-01-06T10:00+05:30")
    assert start("2099-01-07 10:00", "1h", "--timezone", "America/Denver") == unix("2099-01-07T10:00-07:00")
    assert "2099-01-06 10:00:00" in queue.out("gctl", "reserve", "list", env=BERLIN)


def test_timeline(queue):
    reserve(queue, "2099-01-05 06:00", "6h", "--gpu-spec", "0,1")
    reserve(queue, "2099-01-05 23:00", "2d")
    reserve(queue, "now", "12h")
    assert queue.out("gctl", "reserve", "list", "--timeline", "--from", "2099-01-05", "--to", "2099-01-06") == (
        "GPU Reservations Timeline: 2099-01-05 00:00 to 2099-01-06 00:00 UTC\n"
        "\n"
        "      01-05 00:00    01-05 06:00    01-05 12:00    01-05 18:00\n"
        "      ┬──────────────┬──────────────┬──────────────┬──────────────\n"
        "1 u2  ···············░░░░░░░░░░░░░░░······························\n"
        "      2099-01-05 06:00 to 2099-01-05 12:00, GPUs 0,1\n"
        "2 u2  ·························································░░░\n"
        "      2099-01-05 23:00 to 2099-01-07 23:00, any 1 GPU\n"
        "\n"
        "Legend: ░ Pending\n"
        "1 reservation outside this period; widen it with --range, --from or --to.\n"
    )
    for options, bar in (
        (["--range", "48h"], "█" * 15 + "·" * 45),
        (["--range", "-24h:+24h"], "·" * 29 + "█" * 16 + "·" * 15),
        (["--range=-24h"], "·" * 59 + "█"),
        ([], "█" * 3 + "·" * 57),
    ):
        chart = queue.out("gctl", "reserve", "list", "--timeline", *options)
        assert f"3 u2  {bar}\n" in chart
        assert "Legend: █ Active  ▼ Now\n" in chart


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    """A daemon that is sent nothing but what must be refused."""
    lab = Lab(tmp_path_factory.mktemp("untouched"))
    try:
        yield lab.start()
        assert (lab.get("/reservations"), lab.get("/quotas")["overrides"]) == ([], {})
    finally:
        lab.close()


NEW = "reserve create --user u2 --gpus 1"


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("", 2, "see gctl --help"),
        ("set-gpus 1-2", 1, "Invalid GPU indices [2]"),
        ("set-gpus one", 1, "such as 0,2 or 0-3"),
        ("gpu-process ignore --gpu 0 --pid 1", 1, "PID 1 is not currently running on GPU 0"),
        ("gpu-process unignore --gpu 0 --pid 1", 1, "was not found"),
        ("set-limit 9 1", 1, "Job 9 not found"),
        ("set-limit 1-3 1", 1, "names no job or group"),
        ("set-limit 12345678-0000-0000-0000-000000000000 1", 1, "No jobs found with group_id"),
        ("set-limit 1 -1", 2, "not a whole number"),
        ("quota set --max-queued-jobs 1", 1, "select exactly one subject"),
        ("quota remove --user u1 --default-user", 1, "select exactly one subject"),
        ("quota set --user u1", 1, "provide at least one of"),
        ("quota set --user= --max-queued-jobs 1", 1, "--user is blank"),
        ("quota set --user u1 --max-queued-jobs many", 2, "not a whole number"),
        ("quota remove --project vis", 1, "no matching quota override"),
        ("reserve get 99", 1, "Reservation 99 not found"),
        ("reserve cancel 99", 1, "Reservation 99 not found"),
        ("reserve list --status soon", 1, "use pending, active"),
        ("reserve list --timeline --range 48", 1, "Invalid range '48'"),
        ("reserve list --timeline --range +2h:-2h", 1, "must end after it begins"),
        ("reserve list --timeline --range 2h --from now", 2, "--range excludes"),
        (f"{NEW} --gpu-spec 0 --start now --duration 1h", 2, "not allowed with"),
        (f"{NEW} --start now --duration 2", 1, "give it with units"),
        (f"{NEW} --start now --duration 2:30", 1, "give it with units"),
        (f"{NEW} --start now --duration 0h", 1, "greater than 0"),
        (f"{NEW} --start monday --duration 1h", 1, "Invalid start time 'monday'"),
        (f"{NEW} --start 2020-01-01 --duration 1h", 1, "use --start now"),
        (f"{NEW} --start now --duration 1h --timezone Mars", 1, "Unknown time zone 'Mars'"),
        (
            f"{NEW} --start 2099-03-29T02:30 --duration 1h",
            1,
            "does not exist, as clocks go forward then; use 2099-03-29T01:30+01:00 or 2099-03-29T03:30+02:00",
        ),
        (
            f"{NEW} --start 2099-11-01T01:30 --duration 1h --timezone America/New_York",
            1,
            "comes twice, as clocks go back then; use 2099-11-01T01:30-04:00 or 2099-11-01T01:30-05:00",
        ),
    ],
)
def test_bad_input(untouched, command, code, words):
    assert words in untouched.refused("gctl", *command.split(), code=code, env=BERLIN)


def test_help_at_every_level(lab):
    assert "set-gpus" in lab.out("gctl", "help")
    assert "cancel" in lab.out("gctl", "reserve", "help")
    assert "--max-queued-jobs" in lab.out("gctl", "help", "quota", "set")


def test_drain_by_a_time_tells_everyone_and_waits_until_the_machine_is_empty(queue):
    blocker = queue.blocker()
    queue.run("gctl", "drain", "--by", "tomorrow 23:00", "--reason", "new driver")
    assert "(new driver): only jobs that end by then" in queue.out("ginfo")
    queue.run("gbatch", "--wait", "--time", "1m", "true")
    assert "without --time waits" in queue.run("gbatch", "true").stderr
    waiter = queue.spawn("gctl", "drain", "--by", "now+2s", "--wait")
    until(lambda: queue.get("/status")["draining"], "the time to come")
    assert waiter.poll() is None
    queue.unblock(blocker)
    assert (waiter.communicate()[0].endswith("The machine is empty.\n"), queue.job(3)["state"]) == (True, "Queued")
