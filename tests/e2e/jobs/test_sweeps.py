import contextlib
import csv
import json
import socket

from tests.support.lab import seconds
from tests.support.screen import Screen

VALUES = ["it's", 'say "hi"', "$HOME `id` $(id)", "a  b;c|d", "\\n\\", "*", "{v}", "-n", "é\udcff"]


def submit_all(lab, *arguments, **settings):
    return list(map(int, lab.out("gbatch", "--parsable", *arguments, **settings).split()))


def test_arrays_and_lists_of_commands(queue):
    lines = queue.out("gbatch", "--array", "1,5,10-14:2%1", "echo $GFLOW_ARRAY_TASK_ID").splitlines()
    assert lines == [
        f"Submitted 5 batch jobs with group_id: {queue.job(1)['group_id']}",
        "  (You can update the limit with: gctl set-limit 1 <N>)",
        *(f"Submitted batch job {n} (gjob-{n})" for n in range(1, 6)),
    ]
    assert [queue.output(n) for n in range(1, 6)] == ["1\n", "5\n", "10\n", "12\n", "14\n"]
    for n in range(1, 5):
        assert seconds(queue.job(n)["finished_at"]) <= seconds(queue.job(n + 1)["started_at"])

    text = "# two jobs\r\necho a | tr a A\r\n\r\n  echo {x} $GFLOW_ARRAY_TASK_ID\r\n"
    (queue.work / "jobs.txt").write_bytes(text.encode("utf-8-sig"))
    for ids in (submit_all(queue, "--commands", "jobs.txt"), submit_all(queue, "--commands", "-", input=text)):
        assert [queue.output(n) for n in ids] == ["A\n", "{x} 2\n"]
    assert "echo a | tr a A" in queue.out("gjob", "sweep", "@")
    assert "line 2: ends with a backslash" in queue.refused("gbatch", "--commands", "-", input="true\necho \\\na\n")
    for stray in ("\xa0", "\0", "\x1b"):
        text = f"echo '\xa0'\necho{stray}a\n"
        assert "line 2: holds the invisible" in queue.refused("gbatch", "--commands", "-", input=text)
    assert "no command" in queue.refused("gbatch", "--commands", "-", input="# none\n")
    assert len(queue.states()) == 9


def test_values_arrive_exactly(queue):
    (queue.work / "show.sh").write_text('printf "%s|" "$1" "$GFLOW_PARAM_V"')
    ways = [
        ["printf", "%s|", "{v}", "{v}"],
        ["printf '%s|' {v} \"{v}\" | cat"],
        ["bash", "-c", "printf '%s|' {v} '{v}'"],
        ["V={v}", "sh", "-c", 'printf "%s|" "$V" "$GFLOW_PARAM_V"'],
        ["show.sh", "{v}"],
    ]
    for way in ways:
        ids = submit_all(queue, "--param", "v=" + ",".join(VALUES), *way)
        assert [queue.output(n) for n in ids] == [f"{value}|{value}|" for value in VALUES], way


def test_files_cross_with_ranges_and_name_the_jobs(queue):
    (queue.work / "runs.csv").write_bytes(
        'My runs\r\nmodel;size\r\n vit ;"64,128"\r\n\r\nréseau;4\r\n'.encode("cp1252")
    )
    options = ("--param-file", "runs.csv", "--param", "lr=0.05:0.2:0.1", "--name-template", "{model}_lr{lr}")
    assert "{other}, which is no parameter" in queue.run("gbatch", *options, "echo {size} {other}", code=1).stderr
    ids = submit_all(queue, *options, "-o", "{model}/{lr}.log", "--wait", ": {model} {lr}; echo {size} {other}")
    assert [queue.job(n)["run_name"] for n in ids] == [
        "gjob-1-vit_lr0_05",
        "gjob-2-vit_lr0_15",
        "gjob-3-réseau_lr0_05",
        "gjob-4-réseau_lr0_15",
    ]
    assert (queue.work / "vit" / "0.15.log").read_text() == "64,128 {other}\n"
    shown = queue.out("gjob", "show", "4")
    assert " 0.15; echo 4 {other}\n\nParameters:\n  lr=0.15\n  model=réseau\n  size=4\n" in shown
    assert "line 2" in queue.refused("gbatch", "--param-file", "runs.csv", "echo {Model}")


def test_a_submission_is_one_thing(queue):
    work = "case {x} in flaky) [ $GFLOW_ATTEMPT = 2 ];; bad) [ -e mended ] || exit 4;; esac"
    queue.submit("--hold", "--param", "x=good,flaky,bad", "--max-retries", "1", "--max-concurrent", "1", work)
    after, always = queue.submit("-d", "sweep:2", "true"), queue.submit("-d", "afterany:sweep:1", "true")
    assert queue.out("gjob", "update", "sweep:1", "-p", "20").count("updated successfully") == 3
    queue.run("gjob", "release", "sweep:1")
    assert "Job 7 ended as Failed" in queue.run("gjob", "wait", "sweep:1", code=4).stderr
    assert (queue.ended(after)["state"], queue.ended(always)["state"]) == ("Cancelled", "Finished")

    rows = [["1", "good", "Finished", "0", "1"], ["6", "flaky", "Finished", "0", "2"], ["7", "bad", "Failed", "4", "2"]]
    header, *table, _, summary, _ = (line.split() for line in queue.out("gjob", "sweep", "1").splitlines())
    assert header == ["ID", "x", "STATE", "EXIT_CODE", "TIME", "ATTEMPTS"]
    assert [row[:4] + row[5:] for row in table] == rows
    assert " ".join(summary) == "sweep:1: 2 finished, 1 failed"
    header, *table = csv.reader(queue.out("gjob", "sweep", "sweep:6", "-o", "csv").splitlines())
    assert header == ["id", "x", "state", "exit_code", "time", "attempts"]
    assert [row[:4] + row[5:] for row in table] == rows
    document = json.loads(queue.out("gjob", "sweep", "@", "--output", "JSON"))
    assert (document["sweep"], document["total"]) == (1, 3)
    assert document["tasks"][2].items() >= {"id": 7, "parameters": {"x": "bad"}, "exit_code": 4}.items()
    assert queue.out("gjob", "show", "sweep:1").count("Job Details:") == 3

    (queue.work / "mended").touch()
    assert "Submitted batch job 8 " in queue.out("gjob", "redo", "sweep:1", "--failed", "--cascade")
    assert queue.run("gjob", "wait", "sweep:1", "9").stderr == ""
    assert queue.job(9)["redone_from"] == after
    assert queue.out("gjob", "sweep", "1").endswith("sweep:1: 3 finished\n")
    assert "nothing to redo" in queue.refused("gjob", "redo", "sweep:1", "--failed")
    assert "99 not found" in queue.refused("gjob", "sweep", "99")
    assert "any one job" in queue.refused("gjob", "sweep", "1-3")
    assert "several jobs" in queue.refused("gjob", "log", "--follow", "sweep:1")

    queue.blocker("-g2", "--array", "1-3")
    assert queue.out("gjob", "hold", "sweep:@") == "Job 11 put on hold.\nJob 12 put on hold.\n"
    assert queue.out("gcancel", "sweep:11") == "".join(f"Job {n} cancelled.\n" for n in (10, 11, 12))


def test_wait_shows_progress_on_a_terminal(queue):
    queue.blocker("--array", "1-3", "--max-concurrent", "2")
    screen = Screen(queue, "gjob", "wait", "sweep:1")
    screen.expect("0/3  2 running, 1 waiting")
    queue.unblock(1)
    screen.expect("1/3  2 running, 1 finished")
    queue.unblock(2), queue.unblock(3)
    assert screen.finish() == 0
    assert f"[{'#' * 24}] 3/3  3 finished" in screen.text


def test_each_running_job_has_a_free_port_unless_it_set_its_own(queue):
    show = "echo $MASTER_PORT $PET_MASTER_PORT; until [ -e go ]; do sleep 0.02; done"
    ports = [queue.until_logged(n, "\n").split() for n in submit_all(queue, "--array", "1-3", show)]
    assert len({master for master, pet in ports if master == pet}) == 3
    (queue.work / "go").touch()
    with socket.socket() as busy:
        taken = max(int(master) for master, _ in ports) + 1
        with contextlib.suppress(OSError):  # another test's job has it, which serves as well
            busy.bind(("127.0.0.1", taken))
        assert int(queue.output(queue.submit(show)).split()[0]) != taken
    assert queue.output(queue.submit(show, env={"MASTER_PORT": "1234"})) == "1234 1234\n"

    outer = queue.submit("--param", "x=1", "echo $MASTER_PORT; gbatch --wait 'echo $MASTER_PORT $GFLOW_PARAM_X'")
    outer_port = queue.output(outer).split()[0]
    (inner_port,) = queue.output(outer + 1).split()
    assert inner_port != outer_port


def test_a_redo_keeps_the_failed_runs_output(queue):
    queue.run("gbatch", "--wait", "--array", "1-2", "--output", "o%a.log", "echo job $GFLOW_JOB_ID; false", code=1)
    queue.run("gjob", "redo", "sweep:1", "--failed")
    queue.run("gjob", "wait", "sweep:1", code=1)
    assert (queue.work / "o1.log").read_text() == "job 1\njob 3\n"
