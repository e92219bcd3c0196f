import shutil

import pytest

from tests.support.lab import until
from tests.support.screen import Screen


@pytest.fixture
def tmux(lab):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not on PATH")
    return lab.start('[executor]\ntype = "tmux"\n')


def sessions(lab):
    return set(lab.out("tmux", "list-sessions", "-F", "#S", code=None).split())


def until_shown(lab, session, text):
    until(lambda: text in lab.out("tmux", "capture-pane", "-p", "-t", f"={session}:", code=None), f"{text} in tmux")


def test_attach_reaches_a_debugger(tmux):
    tmux.submit("--hold", "-n", "debug", "-g1", "python", "-c", "x = 6; breakpoint(); raise SystemExit(x)")
    screen = Screen(tmux, "gjob", "attach", "@", size=(30, 100))
    screen.expect("Waiting for job 1 to start")
    tmux.run("gjob", "release", "1")
    screen.expect("Attaching to tmux session 'gjob-1-debug' for job 1...")
    screen.expect("(Pdb)")
    screen.type("p x * 7007\r")
    screen.expect("42042")
    screen.type("c\r")
    assert tmux.ended(1)["exit_code"] == 6
    screen.expect("The job has ended")
    screen.type("\x02d")
    assert screen.finish() == 0
    assert sessions(tmux) == {"gjob-1-debug"}


def test_logs_exit_codes_and_retries_are_as_without_it(tmux):
    assert tmux.output(tmux.submit("test -t 0 && test -t 1 && echo a && echo b >&2")) == "a\nb\n"
    until_shown(tmux, "gjob-1", "a\nb\n")
    assert tmux.output(tmux.submit("seq", "200000")) == "".join(f"{n}\n" for n in range(1, 200001))
    until_shown(tmux, "gjob-2", "200000")
    tmux.run("gbatch", "--wait", "--max-retries", "1", "exit $((GFLOW_ATTEMPT + 2))", code=4)
    tmux.run("gbatch", "--wait", "no-such-program", code=127)
    tmux.run("gcancel", tmux.until_state(tmux.blocker(), "Running")["id"])
    assert tmux.ended(6)["state"] == "Cancelled"
    assert tmux.out("grun", "echo", "here") == "here\n"


def test_closing_sessions(tmux):
    tmux.submit("-n", "ok", "true"), tmux.submit("--auto-close", "false"), tmux.blocker()
    closing = tmux.blocker("--auto-close")
    tmux.submit("-n", "other", "true")
    tmux.run("gjob", "wait", "1,2,5", code=1)
    until(lambda: len(sessions(tmux)) == 5, "five sessions")
    tmux.unblock(closing)
    until(lambda: sessions(tmux) == {"gjob-1-ok", "gjob-2", "gjob-3", "gjob-5-other"}, "the session to close itself")
    tmux.run("tmux", "new-session", "-d", "-s", "mine")

    assert tmux.out("gjob", "close") == ""
    result = tmux.run("gjob", "close-sessions", "-j", "1,3,4")
    assert (result.stdout, result.stderr) == ("gjob-1-ok\n", "gjob close-sessions: Closed=1 AlreadyClosed=1 Failed=0\n")
    assert tmux.out("gjob", "close", "-s", "failed", "-p", "other") == ""
    assert tmux.out("gjob", "close", "-p", "other") == "gjob-5-other\n"
    assert tmux.out("gjob", "close", "--all") == "gjob-2\n"
    assert sessions(tmux) == {"gjob-3", "mine"}
    assert tmux.out("gqueue", "-a", "-T", "-f", "JOBID").split() == ["JOBID", "3"]


def test_a_job_outlives_the_daemon_and_its_session(tmux):
    tmux.submit("echo ready; read word; echo got $word; until [ -e go ]; do sleep 0.02; done; echo late; exit 3")
    until_shown(tmux, "gjob-1", "ready")
    tmux.kill_daemon()
    tmux.run("tmux", "send-keys", "-t", "=gjob-1:", "keys", "Enter")
    tmux.until_logged(1, "got keys")
    tmux.run("gflowd", "start")
    tmux.run("tmux", "kill-server")
    follower = tmux.spawn("gjob", "attach", "1")
    assert follower.stdout.readline() == "ready\n"
    (tmux.work / "go").touch()
    assert tmux.ended(1)["exit_code"] == 3
    assert follower.stdout.read() == "keys\ngot keys\nlate\n"
    follower.communicate()


def test_by_default_attach_follows_the_log(queue):
    queue.submit("echo first; until [ -e go ]; do sleep 0.02; done; echo second")
    leaving = Screen(queue, "gjob", "attach", "1")
    staying = Screen(queue, "gjob", "a", "1")
    leaving.expect("first")
    leaving.type("\x03")
    assert leaving.finish() == 130
    (queue.work / "go").touch()
    assert staying.finish() == 0
    assert staying.text.endswith("first\r\nsecond\r\n")
    assert queue.job(1)["state"] == "Finished"
