"""gjob exec, gjob signal and galloc, with real processes and terminals."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.lab import is_alive, until
from tests.support.screen import Screen


@pytest.fixture(autouse=True)
def bash(lab):
    lab.env["SHELL"] = "/bin/bash"


def at_its_prompt(screen):
    screen.type("echo pro''mpt\n")
    screen.expect("prompt")
    return screen


def test_a_command_has_the_jobs_directory_variables_and_gpus_and_its_own_streams_and_code(queue):
    (queue.work / "sub").mkdir()
    queue.blocker("-g1")
    job = queue.submit("-g1", "--chdir", "sub", "--env", "A=job", "sleep 600")
    command = 'tr a-z A-Z; echo "$A $CUDA_VISIBLE_DEVICES ${PWD##*/}" >&2; exit 3'
    result = queue.run("gjob", "exec", job, command, input="in", env={"A": "caller"}, code=3)
    assert (result.stdout, result.stderr) == ("IN", "job 1 sub\n")
    assert queue.out("gjob", "exec", job, "--", "printf", "%s|", "a b", "--help") == "a b|--help|"
    assert "cannot run 'nothing'" in queue.run("gjob", "exec", job, "nothing", code=127).stderr
    assert (queue.job(job)["state"], queue.log(job)) == ("Running", "")
    assert "only inside a running job" in queue.refused("gjob", "exec", queue.submit("-g1", "true"), "true")


def test_a_command_ends_with_its_caller_or_with_the_job_but_outlasts_the_daemon(queue):
    def begin():
        caller = queue.spawn("gjob", "exec", job, "echo $$; exec sleep 600")
        return caller, int(caller.stdout.readline())

    job = queue.blocker()
    for number in (signal.SIGKILL, signal.SIGTERM):
        caller, pid = begin()
        caller.send_signal(number)
        caller.communicate()
        until(lambda pid=pid: not is_alive(pid), "the command to end")
    caller, pid = begin()
    queue.run("gflowd", "restart")
    assert f"{pid}=sleep 600" in until(lambda: "Processes" in (shown := queue.out("gjob", "show", job)) and shown, "it")
    queue.unblock(job)
    assert (f"Job {job} has ended" in caller.communicate()[1], caller.returncode, is_alive(pid)) == (True, 1, False)
    assert queue.ended(job)["state"] == "Finished"


def test_a_command_waits_for_a_job_that_is_still_starting(queue):
    conda = queue.work / "conda"
    conda.write_text("#!/bin/sh\ntouch begun; until [ -e go ]; do sleep 0.02; done; echo export ACTIVE=yes\n")
    conda.chmod(0o755)
    job = queue.submit("--conda-env", "slow", "sleep 600", env={"CONDA_EXE": str(conda)})
    until((queue.work / "begun").exists, "the activation")
    caller = queue.spawn("gjob", "exec", job, "printenv", "ACTIVE")
    lent = os.readlink(f"/proc/{caller.pid}/fd/1")
    shepherd = next(process for process in queue.processes() if process.name() == "gflow-shepherd")
    until(lambda: lent in map(os.readlink, Path(f"/proc/{shepherd.pid}/fd").iterdir()), "the request to arrive")
    (queue.work / "go").touch()
    assert caller.communicate()[0] == "yes\n"


def test_a_signal_goes_to_the_processes_that_handle_it(queue):
    handler = (
        "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: print('saved')); print('up'); time.sleep(600)"
    )
    job = queue.submit(f'python -c "{handler}"; echo the wrapper goes on')
    queue.until_logged(job, "up")
    queue.run("gjob", "signal", job, "usr1")
    queue.until_logged(job, "saved")
    assert "Unknown signal" in queue.refused("gjob", "signal", job, "USR9")
    queue.run("gjob", "signal", job, "KILL")
    assert queue.ended(job)["signal"] == signal.SIGKILL


def test_an_allocation_waits_its_turn_and_outlives_its_terminals(queue):
    blocker = queue.blocker("-g2")
    first = Screen(queue, "galloc", "-g1", "-t", "2h")
    first.expect("Job 2")
    queue.unblock(blocker)
    first.expect("Come back with gjob exec 2")
    second = at_its_prompt(Screen(queue, "gjob", "exec", 2))
    at_its_prompt(first).hang_up()
    second.type("sleep 600\n")
    until(lambda: "sleep 600" in queue.out("gjob", "show", 2), "the command")
    second.type("\x03")
    until(lambda: "sleep 600" not in queue.out("gjob", "show", 2), "Ctrl-C to end it")
    second.type("echo GPU=$CUDA_VISIBLE_DEVICES; exit 4\n")
    assert (second.finish(), "GPU=0" in second.text, queue.job(2)["state"]) == (4, True, "Running")
    third = at_its_prompt(Screen(queue, "gjob", "exec", 2))
    queue.run("gcancel", 2)
    assert (third.finish(), "Job 2: it was cancelled" in third.text) == (128 + signal.SIGTERM, True)


def test_galloc_detaches_and_ctrl_c_gives_up_a_waiting_one(queue):
    assert queue.out("galloc", "-g2", "--detach") == "1\n"
    waiting = Screen(queue, "galloc", "-g1")
    waiting.expect("Job 2")
    waiting.type("\x03")
    assert (waiting.finish(), queue.states()) == (130, {1: "Running", 2: "Cancelled"})


@pytest.mark.parametrize("command", [("galloc",), ("grun",), ("grun", "--pty", "bash")])
def test_a_shell_is_warned_of_the_limit_and_told_why_it_ended(queue, command):
    screen = at_its_prompt(Screen(queue, command[0], "-g1", "-t", "1h", "--grace", "500", *command[1:]))
    queue.run("gjob", "update", 1, "-t", "6s")
    screen.expect("Job 1 reaches its time limit in")
    assert screen.finish() in (128 + signal.SIGHUP, 128 + signal.SIGTERM)
    assert "Job 1: it reached its time limit" in screen.text


def test_an_idle_allocation_is_warned_and_ended(lab):
    lab.start('daemon.gpu_poll_interval_secs = 1\nlimits.interactive_idle_timeout = "4s"')
    screen = Screen(lab, "galloc", "-g1")
    screen.expect("Job 1 is idle, and ends in")
    screen.finish()
    assert "ended after 4s with its GPUs, CPUs and terminals idle" in screen.text


def test_small_habits(queue):
    queue.run("gbatch", "--wait", "echo hello")
    assert queue.out("gjob", "logs", 1) == "hello\n"
    assert "gjob log -F 617" in queue.refused("gjob", "log", "-f", 617, code=2)
    for command in (("gjob", "show", "1"), ("gctl", "reserve", "list")):
        assert f"{' '.join(command).removesuffix(' 1')} --help" in queue.refused(*command, "--wrong", code=2)
