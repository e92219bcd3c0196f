"""Dry runs, which the daemon answers by its own rules, and what every face can now set."""

import subprocess

import pytest

import gflow


def test_gbatch_dry_run_asks_a_daemon_if_there_is_one(lab):
    listing = "Would submit 1 batch job:\n  [1] true (GPUs: 3)\n"
    alone = lab.run("gbatch", "--dry-run", "-g3", "true")
    assert (alone.stdout, alone.stderr, lab.state.exists()) == (listing, "", False)
    lab.start()
    checked = lab.run("gbatch", "--dry-run", "-g3", "true")
    assert checked.stdout == listing
    assert checked.stderr.startswith("Warning: it would be refused: The job asks for 3 GPUs")
    lab.run("gctl", "drain")
    assert "draining" in lab.run("gbatch", "--dry-run", "--array", "1-3", "true").stderr
    assert lab.submit("true") == 1


@pytest.mark.parametrize("where", ["query", "body"])
def test_dry_run_changes_nothing_on_any_route(queue, where):
    def ask(method, path, body):
        if where == "query":
            return queue.http(method, f"{path}?dry_run=true", body)
        return queue.http(
            method,
            path,
            [body[0] | {"dry_run": True}, *body[1:]] if isinstance(body, list) else body | {"dry_run": True},
        )

    job, running = queue.submit("--hold", "true"), queue.blocker()
    before = queue.until_state(running, "Running") and queue.get("/jobs")
    new = {"command": "echo {x}", "parameters": {"x": "1"}}
    for path, body, count in (("/jobs", new, 1), ("/jobs/batch", [new, new], 2), ("/submissions", {"job": new}, 1)):
        status, reply = ask("POST", path, body)
        assert (status, reply["count"], reply["jobs"][0]["parameters"]) == (200, count, {"x": "1"})
    assert ask("POST", "/jobs", new | {"depends_on": 99})[0] == 400
    assert ask("PATCH", f"/jobs/{job}", {"priority": 3})[1]["job"]["priority"] == 3
    assert ask("PATCH", f"/jobs/{running}", {"time_limit": [60, 0]})[1]["job"]["time_limit"]["secs"] == 60
    assert ask("POST", "/jobs/update", {"ids": "1-2", "changes": {"cpus": 1}})[1]["done"] == [job]
    assert ask("POST", "/jobs/cancel", {"ids": "1-2"})[1]["done"] == [job, running]
    assert ask("POST", "/jobs/release", {"ids": "1"})[0] == 400
    assert queue.get("/jobs") == before


def test_gcancel_dry_run_lists_all_that_goes_along(queue):
    server = queue.submit("--hold", "--serve", "--stop-with-dependents", "true")
    client = queue.submit("-d", f"ready:{server}", "true")
    queue.submit("-d", client, "true")
    after = "3\tQueued\tblocked\t2\n"
    assert queue.out("gcancel", "--dry-run", server) == f"1\tHold\tok\n2\tQueued\tblocked\t1\n{after}"
    assert queue.out("gcancel", "--dry-run", client) == f"2\tQueued\tok\n{after}1\tHold\tstopped\n"
    queue.run("gcancel", client)
    assert set(queue.states().values()) == {"Cancelled"}
    assert queue.out("gcancel", "--dry-run", "sweep:1") == "1\tCancelled\tinvalid\n"


def test_redo_takes_parameters_and_a_command(queue):
    queue.output(queue.submit("--param", "x=1", "--param", "y=2", "echo {x} {y}"))
    queue.run("gjob", "redo", 1, "--param", "x=a b")
    assert queue.output(2) == "a b 2\n"
    queue.http("POST", "/jobs/redo", {"ids": "2", "changes": {"parameters": {"x": "3"}, "command": "echo {x} {y}."}})
    assert queue.output(3) == "3 {y}.\n"


def test_value_is_never_run_and_brackets_do_not_split(queue):
    queue.output(queue.submit("--param", "x=a; touch hit", "bash", "--login", "-e", "-c", "echo {x} > said"))
    assert "$GFLOW_PARAM_X" in queue.refused("gbatch", "--param", "x=ok,a; touch hit", "eval echo {x}")
    held = queue.submit("--hold", "--param", "x=ok", "eval echo {x}")
    assert "$GFLOW_PARAM_X" in queue.refused("gjob", "update", held, "--param", "x=a; touch hit")
    assert ((queue.work / "said").read_text(), (queue.work / "hit").exists()) == ("a; touch hit\n", False)
    first = queue.submit("--param", "layers=[64,64],{a:[1,2],b:3},(1,2),:(,x", "echo {layers}")
    assert [queue.output(first + n) for n in range(5)] == ["[64,64]\n", "{a:[1,2],b:3}\n", "(1,2)\n", ":(\n", "x\n"]


def test_python_submits_in_a_snapshot(queue, monkeypatch):
    for name, value in queue.env.items():
        monkeypatch.setenv(name, value)
    subprocess.run(["git", "init", "-q"], cwd=queue.work, check=True)
    (queue.work / "version").write_text("old")
    client = gflow.Client()
    job = client.submit("cat version", snapshot=True, hold=True, cwd=queue.work)
    (queue.work / "version").write_text("new")
    client.release(job)
    assert queue.output(job.id) == "old"
