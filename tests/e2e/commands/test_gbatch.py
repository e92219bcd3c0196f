import os
import re
import time

from tests.support.lab import seconds

ODD = 'it\'s "a" $HOME `id` \\ * é \udcff'


def test_every_way_to_give_work(queue):
    (queue.work / "a b.sh").write_text('printf "<%s>" "${BASH_VERSION:+bash}" "$@"')
    (queue.work / "tool").write_text("#!/usr/bin/env python\nimport sys\nprint(sys.argv[1:])")
    (queue.work / "strict.sh").write_text("#!/bin/sh -e\nfalse\necho reached")
    ways = {
        ("printf", "<%s>", "a b", "", "$HOME", "--gpus", "|"): "<a b><><$HOME><--gpus><|>",
        ("--", "echo", "-n", "x"): "x",
        ("echo abc | tr a-c A-C; echo ${USER} >&2",): "ABC\nu1\n",
        ("bash", "-c", "echo ${USER}"): "u1\n",
        ("a b.sh", "-g", "c d"): "<bash><-g><c d>",
        ("tool", "x y"): "['x y']\n",
        ("A=1", "B=it's two", "printenv", "A", "B"): "1\nit's two\n",
        ("A=1 printenv A",): "1\n",
        ("type", "-t", "cd"): "builtin\n",
        ("cat",): "",
    }
    assert {way: queue.output(queue.submit(*way)) for way in ways} == ways
    assert queue.output(queue.submit(input="echo piped\n")) == "piped\n"
    assert queue.output(queue.submit("-", "x y", input='#!/bin/sh\necho "$1"\n')) == "x y\n"
    assert queue.ended(queue.submit("exit", "3"))["exit_code"] == 3
    assert queue.ended(queue.submit("strict.sh"))["exit_code"] == 1


def test_the_forms_that_people_type(queue):
    forms = {
        "-g1 -t 2h -m 1.5G": (1, 7200, 1536),
        "-g=1 -t1-00:00:00 -m=512": (1, 86400, 512),
        "--gres gpu:2 --time=90 --max-mem 1GB": (2, 5400, 1024),
        "--gpus=0 --timelimit 1:30 --memory 64m": (0, 90, 64),
    }
    for form, wanted in forms.items():
        job = queue.job(queue.submit("--hold", *form.split(), "true"))
        assert (job["gpus"], seconds(job["time_limit"]), job["memory_limit_mb"]) == wanted
        assert job["state"] == "Hold"
    line = queue.out("gflow", "gbatch", "-J", "my run.1", "-p5", "-P", " vision ", "--begin", "now+2h", "true")
    assert line == "Submitted batch job 5 (gjob-5-my_run_1)\n"
    job = queue.job(5)
    assert (job["priority"], job["project"], job["reason"]) == (5, "vision", "WaitingForStartTime")
    assert 7100 < seconds(job["scheduled_at"]) - time.time() <= 7200
    job = queue.ended(queue.submit("--begin", "+1s", "true"))
    assert seconds(job["started_at"]) >= seconds(job["scheduled_at"])


def test_wait_output_and_dry_run(queue):
    assert queue.out("gbatch", "--dry-run", "-g1", "echo", "a b") == (
        "Would submit 1 batch job:\n  [1] echo 'a b' (GPUs: 1)\n"
    )
    assert queue.out("gbatch", "--dry-run", "--array", "3-4", "true") == (
        "Would submit 2 array job(s):\n  [1] true (GPUs: 0, task_id: 3)\n  [2] true (GPUs: 0, task_id: 4)\n"
    )
    assert queue.out("gbatch", "--dry-run", "--param", "x=1,2", "echo {x}") == (
        "Would submit 2 batch job(s):\n  [1] echo 1 (GPUs: 0)\n  [2] echo 2 (GPUs: 0)\n"
    )
    assert queue.states() == {}
    assert queue.out("gbatch", "--parsable", "--wait", "true") == "1\n"
    assert "Job 2 ended as Failed" in queue.run("gbatch", "--wait", "exit 7", code=7).stderr
    queue.run("gbatch", "--wait", "kill -9 $$", code=137)

    (queue.work / "out.txt").write_text("old and long\n")
    queue.run("gbatch", "--wait", "--output", "out.txt", "echo new")
    assert (queue.work / "out.txt").read_text() == queue.out("gjob", "log", "4") == "new\n"
    queue.run("gbatch", "--wait", "--array", "1-2", "-o", "logs/%A-%a-%j.txt", "echo $GFLOW_JOB_ID")
    logs = {path.name: path.read_text() for path in (queue.work / "logs").iterdir()}
    assert logs == {"5-1-5.txt": "5\n", "5-2-6.txt": "6\n"}
    queue.run("gbatch", "--wait", "--array", "1-3", "-o", "all.txt", "echo $GFLOW_ARRAY_TASK_ID")
    assert sorted((queue.work / "all.txt").read_text().split()) == ["1", "2", "3"]


def test_new_writes_a_script_that_runs(queue):
    assert queue.out("gbatch", "new", "train") == ""
    assert (queue.work / "train.sh").stat().st_mode & 0o777 == 0o755
    assert "train.sh already exists" in queue.refused("gbatch", "new", "train.sh")
    assert queue.output(queue.submit("-g2", "train.sh")) == "Job 1 has GPUs: 0,1\n"
    active = (queue.work / "train.sh").read_text().replace("## GFLOW", "# GFLOW")
    assert queue.job(queue.submit("--hold", "-m1", input=active))["dependencies"] == ["1"]
    (queue.work / "status").write_text("echo mine")
    assert queue.output(queue.submit("status")) == "mine\n"


def test_what_a_job_sees(queue):
    directory = queue.work / ODD
    directory.mkdir()
    env = {"ODD": ODD + "\nmore", "CUDA_VISIBLE_DEVICES": "7", "not.a-name": "1"}
    job_id = queue.submit("-n", ODD, "env", "-0", cwd=directory, env=env)
    seen = dict(entry.split("=", 1) for entry in queue.output(job_id).split("\0")[:-1])
    ours = {
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GFLOW_JOB_ID": "1",
        "GFLOW_JOB_NAME": "gjob-1-it_s_a_HOME_id_é",
        "GFLOW_ATTEMPT": "1",
        "GFLOW_ARRAY_TASK_ID": "0",
        "PWD": str(directory),
    }
    assert seen.items() >= (queue.env | env | ours).items()
    assert queue.output(queue.submit("pwd -P; umask", cwd=directory, umask=0o027)) == f"{directory}\n0027\n"
    assert queue.output(queue.submit("printf", "%s", ODD)) == queue.out("gjob", "log", "@") == ODD
    (directory / ODD).write_bytes(b'printf "%s|" "$0" "$1" \xfe')
    assert queue.output(queue.submit(ODD, ODD, cwd=directory)) == f"{directory / ODD}|{ODD}|\udcfe|"
    show = "ls /proc/self/fd; grep -E 'SigIgn|SigBlk' /proc/self/status"
    for options in ((), ("--cpus", "1")):  # only a job with a limit is started by a fork
        inherited = queue.output(queue.submit(*options, show)).split()
        assert inherited[:-4] == list("0123")
        assert [int(mask, 16) % 2**31 for mask in inherited[-3::2]] == [0, 0]  # the C library keeps two for itself
    assert "another job's GPU" in queue.run("gbatch", "CUDA_VISIBLE_DEVICES=1", "true").stderr
    assert "\x1b" not in queue.out("gjob", "show", "1-4", queue.submit("-n", "\x1b[2J", "echo", "\x1b[2J"))


def test_a_job_that_cannot_start_says_why(queue):
    (queue.work / "gone").mkdir()
    (queue.work / "odd.sh").write_text("#!/no/such/shell\ntrue")
    (queue.work / "binary").write_bytes(b"\x7fELF\0\0")
    homeless = queue.submit("--hold", "true", cwd=queue.work / "gone")
    (queue.work / "gone").rmdir()
    queue.run("gjob", "release", homeless)
    causes = {
        homeless: ("cannot enter its directory", None),
        queue.submit("no-such-program", "x"): ("'no-such-program' was not found", 127),
        queue.submit("odd.sh"): ("/no/such/shell", 127),
        queue.submit("./binary"): ("Permission denied", 126),
        queue.submit("-o", "odd.sh/log", "true"): ("cannot write its output", None),
    }
    for job_id, (cause, code) in causes.items():
        job = queue.ended(job_id)
        assert (job["state"], job["exit_code"], queue.log(job_id)) == ("Failed", code, "")
        assert cause in job["detail"]
    assert "'no-such-program' was not found" in queue.out("gjob", "show", "2")
    assert "'no-such-program' was not found" in queue.run("gjob", "log", "2").stderr


def test_bad_input_gets_one_line_and_queues_nothing(queue):
    (queue.work / "train.py").write_text("print(1)")
    (queue.work / "empty.sh").write_text("\n")
    cases = {
        "--gpu 1 true": (2, "did you mean --gpus"),
        "-g": (2, "expected one argument"),
        "-g two true": (2, "not a number of GPUs"),
        "-g 1 -g 2 true": (2, "twice"),
        "-p 256 true": (2, "0 to 255"),
        "-d 1 --depends-on-any 2 true": (2, "not allowed with"),
        "--commands list true": (2, "one or the other"),
        "-g 3 true": (1, "2"),
        "-m 9999T true": (1, "memory"),
        "-m lots true": (1, "Invalid memory size"),
        "-t soon true": (1, "Invalid time limit"),
        "--begin someday true": (1, "Invalid begin time"),
        "--shared -g1 true": (1, "Shared jobs must set a GPU memory limit"),
        "--signal NOPE@5 -t 1 true": (1, "Invalid --signal"),
        "--retry-on always true": (1, "failure, timeout"),
        "--notify-on bogus true": (1, "Unknown event"),
        "-d 9 true": (1, "Dependency job 9 does not exist"),
        "-d @ true": (1, "Cannot resolve dependency '@' for user 'u1'"),
        "-d afterwards:1 true": (1, "afterany"),
        "--array 3-1 true": (1, "backwards"),
        "--array 1-2 --param x=1 true": (1, "exclude each other"),
        "--param a=1:1000 --param b=1:1000 true": (1, "1000 x 1000"),
        "--param-file none.csv true": (1, "none.csv"),
        "--commands none.txt": (1, "none.txt"),
        "train.py": (1, "gbatch python train.py"),
        "empty.sh": (1, "is empty"),
        "-": (1, "is empty"),
        "list": (1, "gqueue"),
        "status": (1, "gjob show"),
        "log 3": (1, "gjob log"),
    }
    for words, (code, cause) in cases.items():
        assert cause in queue.refused("gbatch", *words.split(), code=code), words
    assert "is closed" in queue.refused("gbatch - <&-", shell=True, code=2)
    ours, theirs = os.openpty()
    assert "give a command" in queue.refused("gbatch", code=2, stdin=theirs)
    os.close(ours), os.close(theirs)
    assert queue.states() == {}


DIRECTIVES = """\
#!/bin/bash
# GFLOW --gpus=1 --shared --gpu-memory 2G   # don't let a comment end the directives
# GFLOW -m 64M -t 2h --grace 3 --signal USR1@30 -p 3
#GFLOW --gpus=2
## GFLOW --gpus=2
  # GFLOW --gpus=2
true
# GFLOW --name 'a #1' --project=vision -c some-env --begin 2099-01-01 --depends-on=@ --no-auto-cancel
# GFLOW --max-retries 2 --retry-on timeout --retry-delay 5 --hold --preemptible --auto-close -o out#%j
# GFLOW --notify-email a@example.org --notify-on job_failed
"""


def test_directives_give_every_option_and_the_command_line_wins(queue):
    queue.submit("--hold", "--array", "1-2", "true")
    (queue.work / "job.sh").write_text(DIRECTIVES)
    wanted = {
        "gpus": 1,
        "gpu_sharing_mode": "Shared",
        "gpu_memory_limit_mb": 2048,
        "memory_limit_mb": 64,
        "time_limit": {"secs": 7200, "nanos": 0},
        "grace_secs": 3,
        "warning_signal": {"signal": 10, "lead_secs": 30, "main_only": False},
        "priority": 3,
        "name": "a #1",
        "project": "vision",
        "conda_env": "some-env",
        "scheduled_at": {"secs_since_epoch": 4070908800, "nanos_since_epoch": 0},
        "dependencies": ["2"],
        "auto_cancel_on_dependency_failure": False,
        "max_retries": 2,
        "retry_on": ["timeout"],
        "retry_delay_secs": 5,
        "state": "Hold",
        "preemptible": True,
        "auto_close_tmux": True,
        "output": "out#%j",
        "notifications": {"emails": ["a@example.org"], "events": ["job_failed"]},
    }
    job = queue.job(queue.submit("job.sh", "an argument"))
    assert {key: job[key] for key in wanted} == wanted
    job = queue.job(queue.submit("-g2", "-p0", "--depends-on-any", "1,2", "--notify-email", "b@example.org", "job.sh"))
    assert (job["gpus"], job["priority"], job["dependencies"], job["dependency_mode"]) == (2, 0, ["1", "2"], "Any")
    assert job["notifications"]["emails"] == ["a@example.org", "b@example.org"]

    assert queue.out("gbatch", input="#\xa0GFLOW --array\xa01-3%2 --parsable --wait\ntrue") == "5\n6\n7\n"
    (queue.work / "p.csv").write_text("c\nz\n")
    sweep = "# GFLOW --param a=1,2 --param b=x --param-file p.csv --name-template {a}{b}{c} --max-concurrent 1\ntrue"
    names = re.findall(r"\((gjob-.*)\)", queue.out("gbatch", "--param", "b=y", input=sweep))
    assert names == ["gjob-8-1yz", "gjob-9-2yz"]


def test_a_bad_directive_is_refused_with_its_line(queue):
    cases = {
        "--gpu 1": "did you mean --gpus",
        "-t soon": "Invalid time limit",
        "-p 2": "twice",
        "--name 'open": "quote is not closed",
        "--name two words": "'words' is not an option",
        "--gpus": "expected one argument",
        "--depends-on-any 1": "only one",
        "--help": "command line",
    }
    for directive, cause in cases.items():
        (queue.work / "job.sh").write_text(f"#!/bin/sh\n# GFLOW -p 1 -d 1\n# GFLOW {directive}\ntrue\n")
        message = queue.refused("gbatch", "job.sh")
        assert message.startswith("Error: job.sh, line 3: ")
        assert cause in message
    assert queue.states() == {}


def test_a_closed_output_is_no_error(queue):
    queue.run("sh", "-c", "gbatch --wait true >&- && gqueue -a >&- 2>&-")
    assert queue.states() == {1: "Finished"}
