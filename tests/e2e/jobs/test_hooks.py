"""Prologs, epilogs and the site's rules for submissions."""

import json
import sys

import pytest

from tests.support.lab import until


def start(lab, **hooks):
    return lab.start("".join(f"hooks.{name} = {json.dumps(text)}\n" for name, text in hooks.items()))


def drains(lab):
    return [gpu["drained"] and gpu["drained"]["reason"] for gpu in lab.get("/info")["gpus"]]


def test_hooks_run_around_a_job_with_its_facts_and_none_of_its_variables(lab):
    note = f'echo "$GFLOW_JOB_ID $GFLOW_GPU_IDS $GFLOW_JOB_USER ${{SECRET-}}|${{GFLOW_EXIT_CODE-}}" >> {lab.work}/notes'
    start(lab, prolog=note, epilog=note)
    lab.run("gbatch", "--wait", "-g2", "echo job >> notes; exit 3", env={"SECRET": "s"}, code=3)
    assert (lab.work / "notes").read_text() == "1 0,1 u1 |\njob\n1 0,1 u1 |3\n"


def test_a_failed_prolog_drains_its_gpu_and_the_job_runs_on_another(lab):
    start(lab, prolog='[ "$GFLOW_GPU_IDS" != 0 ] || { echo checking; echo too hot >&2; exit 1; }')
    assert lab.output(lab.submit("-g1", "echo $GFLOW_GPU_IDS")) == "1\n"
    assert drains(lab) == ["the prolog of job 1 failed: too hot", None]


def test_a_job_whose_prolog_fails_everywhere_is_held(lab):
    start(lab, prolog='[ "$GFLOW_JOB_ID" != 1 ] || { echo over quota; exit 1; }')
    job = lab.submit("-g1", "true")
    until(lambda: lab.job(job)["state"] == "Hold", "the hold")
    assert "the prolog of job 1 failed: over quota" in lab.run("gjob", "why", job).stdout
    assert (lab.output(lab.submit("-g2", "echo ran")), drains(lab)) == ("ran\n", [None, None])


def test_an_epilog_that_hangs_holds_only_its_own_gpu_and_then_drains_it(lab):
    start(lab, epilog='[ "$GFLOW_GPU_IDS" != 0 ] || sleep 600', timeout_secs=5)
    first = lab.submit("-g1", "exit 2")
    lab.run("gbatch", "--wait", "-g1", "true")
    assert lab.ended(first)["detail"] == "it exited with code 2"
    assert drains(lab) == ["the epilog of job 1 failed: the hook took more than 5 s", None]


def test_a_job_whose_prolog_was_cut_short_by_a_crash_runs_once(lab):
    start(lab, prolog=f"cd {lab.work}; touch begun; until [ -e go ]; do sleep 0.02; done")
    job = lab.submit("echo ran")
    until((lab.work / "begun").exists, "the prolog")
    lab.kill_daemon()
    (lab.work / "go").touch()
    lab.run("gflowd", "start")
    assert lab.output(job) == "ran\n"


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_a_hook_that_a_crash_left_behind_is_gone_before_the_next_job(lab, hook):
    # The first run of the hook has the lock for as long as any of its processes lives. timeout makes a process group.
    start(lab, **{hook: f"cd {lab.work}; [ -e begun ] || flock lock timeout 60 sh -c 'touch begun; sleep 60'"})
    lab.submit("-g2", "true")
    following = lab.submit("-g2", "flock -n lock echo alone")
    until((lab.work / "begun").exists, "the hook")
    lab.kill_daemon()
    lab.run("gflowd", "start")
    assert lab.ended(following)["state"] == "Finished"


def test_the_site_can_refuse_a_submission_an_update_or_a_redo(lab):
    start(lab, submit=f"tee {lab.work}/asked | grep -q '\"gpus\": 2' || exit 0; echo one GPU each, please; exit 1")
    job = lab.submit("--hold", "-g1", "--array", "1-3", "--env", "SECRET=hidden", "true")
    asked = (lab.work / "asked").read_text()
    assert ("hidden" in asked, json.loads(asked)["count"], json.loads(asked)["user"]) == (False, 3, "u1")
    lab.run("gcancel", job)
    for command in (("gbatch", "-g2", "true"), ("gjob", "update", job + 1, "-g2"), ("gjob", "redo", job, "-g2")):
        assert "one GPU each, please" in lab.refused(*command)


def test_the_site_sees_what_each_task_will_run(lab):
    (lab.work / "rules.py").write_text(
        "import json, sys\n"
        "job = json.load(sys.stdin)['job']\n"
        "command = job.get('command') or ''\n"
        "if command.startswith('mine') or 'echo coins' in command or 'coins' in job.get('arguments', ()):\n"
        "    sys.exit('no mining')\n"
    )
    start(lab, submit=f"echo >> {lab.work}/calls; {sys.executable} -S {lab.work}/rules.py")
    many = [f"echo {number}" for number in range(3000)]
    lists = {"few": ["true", "mine"], "first_word": [*many, "mine x"], "within": [*many, "echo coins"], "good": many}
    for name, lines in lists.items():
        (lab.work / name).write_text("\n".join(lines))
    (lab.work / "job.sh").write_text("#!/bin/sh\n")
    ended, held = lab.submit("--param", "x=a", "echo {x}"), lab.submit("--hold", "--param", "x=coins", "true")
    template = lab.submit("--hold", "--param", "x=a", "echo {x}")
    lab.ended(ended)
    for command in (
        ("gbatch", "--commands", "few"),
        ("gbatch", "--commands", "first_word"),
        ("gbatch", "--commands", "within"),
        ("gbatch", "--param", "x=a,coins", "echo {x}"),
        ("gbatch", "--param", "x=a,coins", "job.sh", "{x}"),
        ("gjob", "update", template, "--param", "x=coins"),
        ("gjob", "update", f"{held},{template}", "--command", "echo {x}"),
        ("gjob", "redo", ended, "--param", "x=coins"),
    ):
        assert "no mining" in lab.refused(*command)
    (lab.work / "calls").unlink()
    lab.run("gbatch", "--hold", "--commands", "good")
    lab.run("gbatch", "--hold", "--array", "1-50", "true")
    assert (lab.work / "calls").read_text() == "\n\n"
