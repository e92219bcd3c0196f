import re
import shutil

from tests.support.lab import seconds


def test_every_kind_of_dependency(queue):
    good, bad = queue.submit("--hold", "true"), queue.submit("--hold", "false")
    cases = {
        "--depends-on-all @,@~2": "Cancelled",
        "-d @": "Cancelled",
        "-d 1": "Finished",
        "--depends-on-all 1,1,@": "Finished",
        "--depends-on-any 1,2": "Finished",
        "--depends-on-any 2,3": "Cancelled",
        "--dependency afterany:1,2": "Finished",
        "-d afternotok:2": "Finished",
        "-d afternotok:1": "Cancelled",
        "-d afterok:1,afternotok:2": "Finished",
    }
    ids = {case: queue.submit(*case.split(), "true") for case in cases}
    patient = queue.submit("-d", bad, "--no-auto-cancel", "true")
    assert queue.out("gcancel", "--dry-run", "2") == (
        f"2\tHold\tok\n3\tQueued\tblocked\t2\n{patient}\tQueued\tblocked\t2\n"
        "4\tQueued\tblocked\t3\n8\tQueued\tblocked\t3\n"
    )
    assert queue.job(bad)["state"] == "Hold"
    queue.run("gjob", "release", good, bad)
    assert {case: queue.ended(job_id)["state"] for case, job_id in ids.items()} == cases
    assert queue.job(4)["reason"] == {"DependencyFailed": 3}
    assert queue.job(patient)["reason"] == "WaitingForDependency"
    assert queue.out("gcancel", "--dry-run", "1") == "1\tFinished\tinvalid\n"
    assert "99 not found" in queue.refused("gcancel", "--dry-run", "99")
    assert "already ended" in queue.refused("gcancel", "1")
    assert queue.out("gcancel", "@") == f"Job {patient} cancelled.\n"


def test_retries(queue):
    queue.submit("--hold", "-n", "flaky", "--max-retries", "3", "echo $GFLOW_ATTEMPT; [ $GFLOW_ATTEMPT = 3 ]")
    queue.submit("-d", "1", "true")
    queue.run("gjob", "release", "1")
    queue.run("gjob", "wait", "1", "2")
    last = queue.job(4)
    assert (last["run_name"], last["retried_from"], last["redone_from"]) == ("gjob-4-flaky", 3, 1)
    assert (queue.log(4), queue.job(2)["dependencies"]) == ("3\n", ["4"])

    queue.run("gbatch", "--wait", "--max-retries", "1", "--retry-delay", "1", "exit 5", code=5)
    assert seconds(queue.job(6)["started_at"]) - seconds(queue.job(5)["finished_at"]) >= 1
    queue.run("gbatch", "--wait", "--max-retries", "1", "-t", "1s", "sleep 60", code=143)
    queue.run("gbatch", "--wait", "--max-retries", "1", "--retry-on", "timeout", "false", code=1)
    assert list(queue.states().items())[-2:] == [(7, "Timeout"), (8, "Failed")]

    stubborn = "if [ -e pid ]; then ! kill -0 $(cat pid); else trap '' TERM; setsid sleep 60 & echo $! > pid; wait; fi"
    queue.run("gbatch", "--wait", "--max-retries=1", "--retry-on=failure,timeout", "-t1s", "--grace=1", stubborn)
    assert list(queue.states().items())[-2:] == [(9, "Timeout"), (10, "Finished")]


def test_hold_release_and_update(queue):
    queue.submit("--hold", "--array", "1-2", "true")
    queue.submit("--begin", "+1h", "--param", "a=1", "--param", "b=2", "-d", "1", "false")
    assert queue.out("gjob", "h", "@") == "Job 3 put on hold.\n"
    refused = queue.run("gjob", "hold", "3,9", code=1).stderr.splitlines()
    assert refused == [
        "Error: Job 3 is in state 'Hold' and cannot be held. Only Queued jobs can be held.",
        "Error: Job 9 not found",
    ]

    def update(words, **wanted):
        printed = queue.out("gjob", "update", "3", *words.split())
        assert {key: queue.job(3)[key] for key in wanted} == wanted
        return printed

    assert update("-g 1 -p 7 -e env", gpus=1, priority=7, conda_env="env") == (
        "Job 3 updated successfully.\n  UpdatedFields=gpus, conda_env, priority\n"
    )
    limits = {"memory_limit_mb": 64, "gpu_memory_limit_mb": 1024, "max_concurrent": 2, "max_retries": 4}
    flags = "-t 5 -m 64 --gpu-memory 1G --max-concurrent 2 --max-retries 4"
    update(flags, time_limit={"secs": 300, "nanos": 0}, **limits)
    clears = "conda-env time-limit memory-limit gpu-memory-limit max-concurrent max-retries"
    cleared = dict.fromkeys([*limits, "conda_env", "time_limit"]) | {"max_retries": 0}
    update(re.sub(r"\S+", r"--clear-\g<0>", clears), **cleared)
    update("--param b=x,y --param c=3", parameters={"a": "1", "b": "x,y", "c": "3"})
    assert "UpdatedFields=depends_on_ids, dependency_mode\n" in update("-d 2", dependencies=["2"])
    update("--depends-on-any 1,2 --preemptible", dependencies=["1", "2"], dependency_mode="Any", preemptible=True)
    update("--no-auto-cancel-on-dep-failure", auto_cancel_on_dependency_failure=False)
    update("--auto-cancel-on-dep-failure --depends-on-all 1", auto_cancel_on_dependency_failure=True)
    assert "Circular dependency detected" in queue.refused("gjob", "update", "1", "-d", "3")
    assert "No change" in queue.refused("gjob", "update", "3")
    assert "no script" in queue.refused("gjob", "update", "3", "-s", "none.sh")
    queue.refused("gjob", "update", "3", "-g", "3")
    update("--clear-deps", dependencies=[])

    (queue.work / "job.sh").write_text("echo script")
    queue.run("gjob", "update", "1", "-s", "job.sh")
    queue.run("gjob", "update", "3", "-c", "echo {a} {b} | cat")
    assert queue.out("gjob", "release", "2", "--at", "2099-01-02 03:04") == (
        "Job 2 released back to queue (scheduled to start at 2099-01-02 03:04:00 UTC).\n"
    )
    assert queue.job(2)["reason"] == "WaitingForStartTime"
    queue.run("gjob", "release", "1", "3", "--at", "now")
    assert (queue.output(1), queue.output(3)) == ("script\n", "1 x,y\n")


def test_a_running_jobs_limit_can_change(queue):
    extended = queue.submit("-t", "3s", "gjob update $GFLOW_JOB_ID -t 1h; until [ -e go ]; do sleep 0.02; done")
    witness, shortened = queue.blocker("-t", "3s"), queue.blocker()
    queue.until_state(shortened, "Running")
    assert "Only queued or held" in queue.refused("gjob", "update", shortened, "-p", "1")
    queue.run("gjob", "update", shortened, "-t", "1s")
    assert [queue.ended(job_id)["state"] for job_id in (shortened, witness)] == ["Timeout"] * 2
    (queue.work / "go").touch()
    assert "UpdatedFields=time_limit" in queue.output(extended)


def test_redo(queue):
    queue.submit("--hold", "-n", "first", "test -e mended")
    queue.submit("-d", "@", "true"), queue.submit("-d", "@", "true")
    assert "cannot be redone" in queue.refused("gjob", "redo", "1")
    queue.run("gjob", "release", "1")
    queue.until_state(3, "Cancelled")
    (queue.work / "mended").touch()
    assert queue.out("gjob", "redo", "1", "--cascade", "-g", "1") == (
        "Resubmitting job 1 with parameters:\n  Command=test -e mended\n  GPUs=1\n  Priority=10\n\n"
        "Submitted batch job 4 (gjob-4-first)\n\n"
        "Cascading to 2 dependent job(s)...\n  Job 2 → Job 5 (gjob-5)\n  Job 3 → Job 6 (gjob-6)\n\nCascade complete.\n"
    )
    queue.run("gjob", "wait", "4-6")
    assert (queue.job(6)["dependencies"], queue.job(6)["gpus"]) == (["5"], 0)
    assert queue.out("gjob", "redo", "2", "--clear-deps", "--cascade").endswith("No dependent jobs to cascade.\n")
    assert queue.output(7) == ""
    assert "  TimeLimit=01:00:00\n  DependsOn=7\n" in queue.out("gjob", "redo", "3", "-d", "@", "-t", "1h")


CHECKPOINT = """\
import signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("saved")))
time.sleep(60)
"""


def test_a_warning_reaches_the_program_that_handles_it(queue):
    (queue.work / "train.py").write_text(CHECKPOINT)
    (queue.work / "wrapper.sh").write_text("trap 'echo tidied' EXIT\npython train.py | cat\necho after")
    (queue.work / "own.sh").write_text("trap 'echo mine; exit' USR1\npython train.py &\nwait")
    ways = {
        "USR1@58 python train.py": "saved\n",
        "SIGUSR1@58 wrapper.sh": "saved\nafter\ntidied\n",
        "B:USR1@58 own.sh": "mine\n",
    }
    ids = {way: queue.submit("-t", "1", "--signal", *way.split()) for way in ways}
    assert {way: queue.log(queue.ended(job_id)["id"]) for way, job_id in ids.items()} == ways
    assert "WarningSignal=USR1@58" in queue.out("gjob", "show", "1")


def test_show(queue):
    queue.run("gbatch", "--wait", "-g1", "-t5", "-m1G", "-n", "run", "-P", "vision", "exit 3", code=3)
    shown = re.sub(r"\d\d/\d\d-[\d:]{8}|(?<=waited )[\d:]+|(?<=runtime )[\d:]+", "T", queue.out("gjob", "show", "@"))
    shown, _, usage = shown.partition("\nUsage:\n")
    assert re.fullmatch(r"  CPUTime=00:00:00\n  PeakMemory=\d+M\n", usage)
    assert shown == (
        f"Job Details:\n  ID=1\n  State=Failed (F)\n  Reason={queue.job(1)['detail']}\n  ExitCode=3\n  Name=run\n"
        f"  Priority=10\n  SubmittedBy=u1\n  Owner={queue.get('/whoami')['user']}\n"
        "  Project=vision\n  Command=exit 3\n\n"
        "Resources:\n  GPUs=1\n  GPUSharing=exclusive\n  GPUIDs=0\n  MemoryLimit=1G\n\n"
        f"Execution:\n  WorkingDir={queue.work}\n  JobDir={queue.job(1)['job_dir']}\n"
        f"  TmuxSession=gjob-1-run\n  Program={shutil.which('bash')}\n\n"
        "Timing:\n  TimeLimit=00:05:00\n  Submitted=T (waited T)\n  Started=T\n  Finished=T (runtime T)\n"
    )
    queue.submit("--hold", "true")
    result = queue.run("gjob", "s", "1-3", code=1)
    assert (result.stdout.count("=" * 80), result.stderr) == (1, "Error: Job 3 not found\n")
    for command in ("log", "attach", "wait", "redo", "why"):
        assert "9 not found" in queue.refused("gjob", command, "9")


def test_log(queue):
    queue.submit("--hold", "seq 5; until [ -e go ]; do sleep 0.02; done; printf end")
    assert "Log for job 1 is not available" in queue.refused("gjob", "log", "1")
    follower = queue.spawn("gjob", "log", "--follow", "1")
    queue.run("gjob", "release", "1")
    assert follower.stdout.read(10) == "1\n2\n3\n4\n5\n"
    assert queue.out("gjob", "log", "-f", "2", "@") == "1\n2\n"
    assert queue.out("gjob", "l", "1", "--last", "2") == "4\n5\n"
    queue.refused("gjob", "log", "1", "-l", "0", code=2)
    queue.run("gflowd", "restart")
    (queue.work / "go").touch()
    assert (follower.stdout.read(), follower.communicate()[1], follower.returncode) == ("end", "", 0)


def test_an_unknown_id_is_an_error_for_every_command(queue):
    for words in ("show", "why", "log", "attach", "wait", "sweep", "hold", "release", "redo", "update -p 1"):
        assert queue.refused("gjob", *words.split(), 999) == "Error: Job 999 not found\n"
