"""limits.max_log_size, as jobs and readers meet it."""

import os
import re
import signal
import sys
from itertools import pairwise

import psutil
import pytest

from tests.support.lab import until

LIMIT, SETTING = 1 << 20, 'limits.max_log_size = "1M"'
NOTICE = re.compile(r"\n\[gflow: ([0-9,]+) bytes of output were dropped here .*\n")


def wait_for(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


def counted(first, last):
    return "".join(f"{number}\n" for number in range(first, last + 1))


def check(text, written):
    head, dropped, tail = NOTICE.split(text)
    assert (written.startswith(head), written.endswith(tail)) == (True, True)
    assert len(head) + int(dropped.replace(",", "")) + len(tail) == len(written)
    assert LIMIT * 0.49 < len(text) <= LIMIT


@pytest.mark.parametrize("executor", ["process", "tmux"])
def test_a_log_is_within_the_limit_while_its_job_runs_and_every_reader_has_its_end(lab, executor):
    lab.start(f'{SETTING}\nexecutor.type = "{executor}"')
    job = lab.submit(f"seq 900000; {wait_for('go')}; echo last >&2")
    check(lab.until_logged(job, "\n900000\n"), counted(1, 900_000))
    (lab.work / "go").touch()
    check(lab.output(job), written := counted(1, 900_000) + "last\n")
    assert lab.out("gjob", "log", job) == lab.log(job)
    assert lab.out("gjob", "log", job, "--last", 2) == "900000\nlast\n"
    assert lab.out("gjob", "log", job, "--first", 2) == "1\n2\n"
    content = lab.get(f"/jobs/{job}/log/content?tail=1")
    assert (content["size"], content["content"], content["truncated"]) == (len(written), "last", True)


def test_a_follower_and_the_metrics_go_on_past_the_limit_and_through_a_restart(lab):
    lab.start(SETTING)
    stages = [f"seq {n}000001 {n}400000; echo step {n} loss={n}; {wait_for(n)}" for n in (1, 2, 3)]
    job = lab.submit("--metric", "loss", "; ".join([*stages, f"{sys.executable} -c 'import flash_attn'"]))
    lab.until_logged(job, "loss=1")
    with open(seen := lab.work / "seen", "w") as output:
        follower = lab.spawn("gjob", "log", "--follow", job, stdout=output)

    def until_read(step):
        until(lambda: f"loss={step}" in seen.read_text(), "the follower")
        until(lambda: [step, step] in lab.get(f"/jobs/metrics?ids={job}")[0]["curves"].get("loss", ()), "the value")

    until_read(1)
    lab.kill_daemon()
    (lab.work / "1").touch()
    lab.until_logged(job, "loss=2")
    assert len(lab.log(job)) <= LIMIT
    lab.run("gflowd", "start")
    until_read(2)
    (lab.work / "2").touch()
    until_read(3)
    (lab.work / "3").touch()
    lab.ended(job)
    assert "Cause: ModuleNotFoundError" in lab.out("gjob", "why", job)
    follower.communicate(timeout=30)
    numbers = [int(line) for line in seen.read_text().splitlines() if re.fullmatch("[0-9]{7}", line)]
    assert all(earlier < later for earlier, later in pairwise(numbers))
    assert "No module named 'flash_attn'" in seen.read_text()
    assert lab.get(f"/jobs/metrics?ids={job}")[0]["curves"]["loss"] == [[1, 1], [2, 2], [3, 3]]


def test_files_of_the_owner_s_choice_are_limited_each_and_devices_are_left_alone(server):
    server.start(SETTING)
    command = "seq 500000 >/dev/stdout; seq 600000 >&2"
    job = server.submit("--output", "out", "--error", "errors", command, user="owner")
    assert server.ended(job)["state"] == "Finished"
    check((server.home("owner") / "out").read_text(), counted(1, 500_000))
    check((server.home("owner") / "errors").read_text(), counted(1, 600_000))
    job = server.submit("--output", "/dev/null", "test -c /dev/stdout", user="owner")
    assert server.ended(job)["state"] == "Finished"


def test_a_later_run_adds_to_the_same_limit_and_is_judged_by_its_own_output(lab):
    lab.start(SETTING)
    first_run = "seq 500000; echo 'CUDA out of memory.'; echo step 1 loss=9; exec sleep 600"
    job = lab.submit("--metric", "loss", f'[ "$GFLOW_RESTARTS" = 0 ] && {{ {first_run}; }}; echo step 2 loss=4; exit 3')
    lab.until_logged(job, "loss=9")
    assert lab.http("POST", "/jobs/requeue", {"ids": str(job)})[0] == 200
    lab.ended(job)
    assert "Its log ends with: step 2 loss=4" in lab.out("gjob", "why", job)
    check(lab.log(job), counted(1, 500_000) + "CUDA out of memory.\nstep 1 loss=9\nstep 2 loss=4\n")
    until(lambda: lab.get(f"/jobs/metrics?ids={job}")[0]["curves"]["loss"] == [[1, 9], [2, 4]], "both values")


def writers(lab):
    return [process for process in lab.processes() if process.name() == "gflow-log"]


@pytest.mark.parametrize("options", [(), ("--output", "../data/gflow/logs/%j.log")])
def test_a_job_that_floods_is_stopped_with_its_last_words_and_leaves_no_process(lab, options):
    lab.start(SETTING)
    job = lab.submit(*options, "trap 'echo last words; exit' TERM; yes")
    lab.until_logged(job, "were dropped")
    assert len(writers(lab)) == bool(options)
    lab.run("gcancel", job)
    assert lab.ended(job)["state"] == "Cancelled"
    assert lab.log(job).endswith("last words\n")
    until(lambda: not writers(lab), "the writer to go")

    job = lab.submit(*options, "trap 'echo last words && touch saved; exit' TERM; echo $PPID; sleep 600")
    os.kill(int(lab.until_logged(job, "\n")), signal.SIGKILL)
    assert (lab.ended(job)["state"], (lab.work / "saved").exists()) == ("Failed", True)
    until(lambda: not writers(lab), "the writer to go")


def test_the_file_of_metrics_is_limited_too_and_its_last_value_counts(lab):
    lab.start(SETTING)
    report = """seq 100000 | sed 's/.*/{"loss": &}/' >>$GFLOW_METRICS"""
    job = lab.submit(f"{report}; until [ $(wc -c <$GFLOW_METRICS) -le {LIMIT} ]; do sleep 0.02; done")
    lab.output(job)
    until(lambda: lab.job(job)["metrics"]["loss"]["last"] == 100_000, "the last value")


def test_the_writer_has_the_owner_s_rights_and_is_beyond_the_owner_s_signals(server):
    server.start(SETTING)
    server.blocker("--output", "out", user="owner")
    uids = psutil.Process(until(lambda: writers(server), "the writer")[0].pid).uids()
    assert (uids.real, uids.saved, uids.effective) == (0, 0, server.home("owner").stat().st_uid)


@pytest.mark.parametrize(("value", "complaint"), [('"lots"', "Invalid size"), ("0", "at least 1M"), ("true", "cannot")])
def test_a_bad_size_is_refused(lab, value, complaint):
    lab.configure(f"limits.max_log_size = {value}")
    assert complaint in lab.refused("gflowd", "start")
