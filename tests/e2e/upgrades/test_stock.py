"""gflow's own programs against our daemon, and one scenario played on gflow and on us."""

import json
import re
import shutil
import subprocess
import time

import pytest

from tests.support.lab import BIN, ENDED, Lab, is_alive, until
from tests.support.nvml import Nvml
from tests.support.stock import stock_bin

# Each step is a command line. "until ID STATE" waits, and a leading ! expects a refusal, whose words are not compared.
SCENARIO = """
gbatch -n ok.job -P vision -t 1:30 -m 1G bash ok.sh hello world
gbatch --max-retries 1 bash fail.sh
gbatch -g 2 -p 200 -t 10:00:00 -n wide sleep 600
until 1 Finished
until 4 Failed
until 3 Running
gbatch -g 3 -t 20:00:00 -p 5 true
gbatch --depends-on 3 -n next job.sh
gbatch --depends-on-all @,3 --no-auto-cancel true
gbatch --depends-on-any 4,6 true
gbatch -d 4 true
gbatch -g 4 --array 1-2 --max-concurrent 1 true
gbatch -g 4 --param lr=0.1,0.2 --param-file p.csv --name-template lr{lr}_{opt} echo {lr} {opt}
gbatch --begin 2040-01-01 --shared --gpu-memory 2G -g 1 true
gbatch --dry-run -g 2 --param x=0:1:0.25 echo {x}
gbatch --dry-run --array 3-4 echo hi
gbatch --dry-run job.sh
! gbatch -d 99 true
! gbatch --shared true
! gbatch -t never true
gjob hold 10-11
gjob release 11
gjob release --at 2041-01-01 10
gjob update 5 -p 7 -t 30:00:00
gjob hold 12
gcancel --dry-run 1,5
gcancel 13
gctl set-limit 10 2
gctl quota set --user u1 --max-running-gpus 8 --max-queued-jobs 50
gctl quota set --default-project --max-running-jobs 3
gctl quota list
gctl quota remove --default-project
! gctl quota remove --user nobody
gctl reserve create --user u2 --gpus 2 --start 2040-01-01T10:00:00Z --duration 2h
gctl reserve create --user u3 --gpu-spec 0-1 --start 2040-01-01T10:00:00Z --duration 1h30m
! gctl reserve create --user u3 --gpus 1 --start 2040-01-01T11:00:00Z --duration 1h
gctl reserve list
gctl reserve get 2
gctl reserve cancel 1
gctl gpu-process list
gctl show-gpus
ginfo
gqueue
gqueue -a -f JOBID,NAME,ST,USER,TIMELIMIT,MEMORY,PROJECT,NODES
gqueue -a -o json
gqueue -a -o csv
gqueue -c -r state
gqueue -s PD -j 5,6,10
gqueue -u u9
gjob log 1
gjob log --last 1 4
gjob show 1
gjob show 6
gjob show 14
gjob redo 1 -p 0 -g 4
gctl set-gpus 0-2
gctl set-gpus all
gstats -o csv
gcancel 3
until 8 Cancelled
gqueue -s CA
"""
# What we print beside gflow's keys.
OUR_KEYS = {"exit_code", "signal", "estimated_start", "detail"}
OUR_LINES = (
    r"(?m)^  (Reason|ExitCode|Name|Owner|Project|Program|Sweep|EstimatedStart|BeginTime|JobDir)=.*\n"
    r"|\n(Usage|Processes):\n(  .*\n)+"
)
VARYING = (
    (r"\x1b\[[0-9;]*m", ""),
    (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID"),
    (r"(?<![\d/-])202\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.\d]*", "NOW"),
    (r"\d\d/\d\d-\d\d:\d\d:\d\d", "NOW"),
    (r"00:00:\d\d", "00:00:SS"),
    (r"(?m)^(measured|used)_gpu_hours,.*\n", ""),
    (r"(?m)^(avg_wait_secs|avg_runtime_secs|total_gpu_hours|peak_gpu_usage),.*", r"\1"),
)


def comparable(command, output, lab):
    """Less the differences that docs/from-gflow.md lists."""
    output = output.replace(str(lab.work), "WORK")
    for pattern, replacement in VARYING:
        output = re.sub(pattern, replacement, output)
    if command.endswith("-o json"):
        document = json.loads(output)
        return [[(key, value) for key, value in job.items() if key not in OUR_KEYS] for job in document["jobs"]]
    if command == "ginfo":
        return output.partition("\n\n")[0].rstrip("\n")
    return re.sub(OUR_LINES, "", output).replace("(gjob-17-ok_job)", "(gjob-17)").replace("gjob-17-ok_job", "gjob-17")


def play(lab, clients, daemon):
    nvml = Nvml(lab.root / "nvml", gpus=4)
    lab.configure('[executor]\ntype = "process"\n[daemon]\nhost = "127.0.0.1"\ngpu_poll_interval_secs = 1\n')
    if daemon is BIN:
        lab.config_file.write_text(lab.config_file.read_text() + '[scheduler]\npolicy = "greedy"\n')
    # Neither ends at once, since on a busy machine gflow has left such a job unfinished.
    (lab.work / "ok.sh").write_text('echo "$@"; sleep 0.5\n')
    (lab.work / "fail.sh").write_text("echo first\necho last\nsleep 0.5; exit 3\n")
    (lab.work / "job.sh").write_text("#!/bin/bash\n# GFLOW --gpus=1 --time=5\n# GFLOW -p 3\ntrue\n")
    (lab.work / "p.csv").write_text("opt\nadam\nsgd\n")
    lab.spawn(daemon / "gflowd", env=nvml.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    until(lambda: lab.run(clients / "gqueue", code=None).returncode == 0, "the daemon")
    transcript = {}
    for line in SCENARIO.strip().splitlines():
        program, *arguments = line.removeprefix("! ").split()
        if program == "until":
            lab.until_state(int(arguments[0]), arguments[1])
        elif line.startswith("!"):
            lab.run(clients / program, *arguments, code=1)
        else:
            transcript[line] = comparable(line, lab.out(clients / program, *arguments), lab)
    return transcript


def test_same_scenario_gives_what_scripts_parse_on_gflow_on_us_and_with_gflows_clients_on_us(tmp_path):
    transcripts = []
    for name, clients, daemon in (("gflow", stock_bin(), stock_bin()), ("mixed", stock_bin(), BIN), ("us", BIN, BIN)):
        lab = Lab(tmp_path / name)
        try:
            transcripts.append(play(lab, clients, daemon))
        finally:
            lab.close()
    expected, *others = transcripts
    for other in others:
        for step, output in expected.items():
            assert other[step] == output, step


@pytest.fixture
def stock(lab):
    def run(program, *arguments, **settings):
        return re.sub(*VARYING[0], lab.out(stock_bin() / program, *arguments, **settings))

    return run


def test_gflows_clients_get_the_mended_behaviour(queue, stock):
    (queue.work / "job.sh").write_text("echo as submitted\n")
    blocker = queue.blocker()
    stock("gbatch", "-d", blocker, "-t", "5", "job.sh")
    (queue.work / "job.sh").write_text("echo edited\n")
    stock("gjob", "update", "2", "--clear-time-limit")
    assert queue.job(2)["time_limit"] is None
    queue.unblock(blocker)
    assert queue.output(2) == stock("gjob", "log", "@") == "as submitted\n"
    assert "already ended" in queue.run(stock_bin() / "gcancel", "2", code=1).stderr

    stock("gbatch", "--param", "m=it's", "bash", "-c", 'echo ${FROM_NOWHERE-unset} "$1"', "bash", "{m}")
    assert queue.output(3) == "unset it's\n"
    stock("gbatch", "echo one; echo two")
    assert queue.output(4) == "one\ntwo\n"
    stock("gbatch", "no-such-program")
    assert "no-such-program" in queue.ended(5)["reason"]["SystemError"]
    stock("gbatch", "-d", "5", "true")
    assert "Job 6 → Job 8" in stock("gjob", "redo", "5", "--cascade")
    assert "asks for 99 GPUs" in queue.run(stock_bin() / "gbatch", "-g", "99", "true", code=1).stderr


def test_gflows_clients_parse_every_state_that_we_can_be_in(lab, stock):
    nvml = Nvml(lab.root / "nvml")
    nvml.gpu(1, compute={4242: 100})
    lab.start("[limits]\nmax_cpu_jobs = 1\n[quota.users.u2]\nmax_running_jobs = 0", gpus=None, env=nvml.env)
    lab.ended(lab.submit("-t", "1s", "sleep 600"))
    lab.blocker("-g1", "--preemptible", "-n", "\udcff"), lab.blocker(), lab.submit("true")
    lab.submit("-g2", "-d", "afterany:sweep:2", input="true"), lab.submit("-g1", "true", env={"USER": "u2"})
    lab.run("gctl", "quota", "set", "--user", "u3", "--max-running-jobs", "unlimited", "--max-queued-jobs", "1")
    lab.run("gctl", "reserve", "create", "--user", "u2", "--gpus", "1", "--start", "now", "--duration", "1d")
    lab.run("gctl", "drain")
    assert len(json.loads(stock("gqueue", "-a", "-u", "all", "-o", "json"))["jobs"]) == 6
    for view in (["-t"], ["-g"], ["-o", "yaml"], ["--since", "1h"]):
        assert "gjob-4" in stock("gqueue", *view)
    assert "unmanaged(pid=4242)" in stock("ginfo")
    assert stock("gjob", "show", "1-6").count("Job Details:") == 6
    assert "u3" in stock("gctl", "quota", "list")
    assert "Active" in stock("gctl", "reserve", "list", "--active")
    assert "u2" in stock("gctl", "reserve", "list", "--timeline")
    assert json.loads(stock("gstats", "-a", "-o", "json"))["timeout_jobs"] == 1
    stock("gctl", "gpu-process", "ignore", "--gpu", "1", "--pid", "4242")
    assert "gpu=1\tpid=4242" in stock("gctl", "gpu-process", "list")
    stock("gctl", "gpu-process", "unignore", "--gpu", "1", "--pid", "4242")
    stock("gcancel", "--fail", "3")
    assert lab.ended(3)["state"] == "Failed"


def test_gflows_own_gflowd_sees_our_daemon_starts_no_second_and_can_stop_it(queue, stock):
    job, pid = queue.blocker(), queue.pid
    assert "Status: Running" in stock("gflowd", "status")
    assert "already running" in stock("gflowd", "up")
    stock("gflowd", "down")
    until(lambda: not is_alive(pid), "the daemon to stop")
    queue.run("gflowd", "start")
    queue.unblock(job)
    queue.output(job)


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_gflows_clients_find_and_close_our_tmux_sessions(lab, stock):
    lab.start('[executor]\ntype = "tmux"')
    stock("gbatch", "-n", "seen", "true")
    assert lab.ended(1)["state"] in ENDED
    until(lambda: "gjob-1-seen ○" in stock("gqueue", "-a", "-T"), "the session")
    assert stock("gjob", "close-sessions", "-j", "1") == "gjob-1-seen\n"


def test_gflows_mcp_server_works_against_our_daemon(queue):
    queue.output(queue.submit("echo hello"))
    server = queue.spawn(stock_bin() / "gflow", "mcp", "serve", stdin=subprocess.PIPE)

    def call(method, **params):
        print(
            json.dumps({"jsonrpc": "2.0", "id": time.monotonic_ns() % 10**9, "method": method, "params": params}),
            file=server.stdin,
            flush=True,
        )
        return json.loads(server.stdout.readline())["result"]

    call("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "test", "version": "1"})
    print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin, flush=True)
    assert (
        call("tools/call", name="get_job_log", arguments={"job_id": 1})["structuredContent"]["text"].strip() == "hello"
    )
    assert call("tools/call", name="get_queue_pressure", arguments={})["structuredContent"]["total_gpus"] == 2
    server.communicate()
