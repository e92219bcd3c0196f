import signal
import subprocess

from tests.support.lab import is_alive, until
from tests.support.screen import Screen

SLEEPER = "echo $$ > pid; echo ready; exec sleep 60"


def sleeper_is_alive(lab):
    return is_alive(int((lab.work / "pid").read_text()))


def test_it_behaves_as_the_command(queue):
    result = queue.run("grun", "-g1", "tr a-z A-Z; echo $CUDA_VISIBLE_DEVICES >&2; exit 3", input="é\udcffa", code=3)
    assert result.stdout == "é\udcffA"
    assert result.stderr.splitlines()[-1] == "0"
    assert (queue.job(1)["state"], queue.job(1)["exit_code"]) == ("Failed", 3)
    assert queue.out("grun", "A=x y", "printenv", "A") == "x y\n"
    assert queue.out("grun yes | grun head -n 2", shell=True) == "y\ny\n"
    assert "was not found" in queue.run("grun", "no-such-program", code=127).stderr
    assert "time limit" in queue.run("grun", "-t", "1s", "sleep", "60", code=143).stderr
    assert "did not run" in queue.run("grun", "-d", "1", "true", code=1).stderr
    assert "run grun again" in queue.refused("gjob", "redo", "1")
    queue.refused("grun", "-g", "3", "true")
    queue.refused("grun", code=2)


def test_ctrl_c(queue):
    queue.blocker("-g2")
    waiting = Screen(queue, "grun", "-g1", "true")
    waiting.expect("grun: Job 2")
    waiting.type("\x03")
    assert waiting.finish() in (130, -signal.SIGINT)
    assert queue.job(2)["state"] == "Cancelled"

    running = Screen(queue, "grun", SLEEPER)
    running.expect("ready")
    running.type("\x03")
    assert running.finish() == -signal.SIGINT
    assert not sleeper_is_alive(queue)

    handling = Screen(queue, "grun", "trap 'read a; echo got $a; exit 5' INT; echo ready; while :; do sleep 0.1; done")
    handling.expect("ready")
    handling.type("\x03typed\n")
    assert handling.finish() == 5
    assert "got typed" in handling.text


def test_a_shell_with_a_gpu(queue):
    screen = Screen(queue, "grun", "-g", "1", "--pty", "bash", "--norc", size=(30, 100))
    screen.type("echo gpu=$CUDA_VISIBLE_DEVICES size=$(stty size </dev/tty)\n")
    screen.expect("gpu=0 size=30 100")
    screen.resize(40, 120)
    screen.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.02; done; sh -c 'echo re$0; exec sleep 60' sized\n")
    screen.expect("resized")
    screen.type("\x1a")
    screen.expect("Stopped")
    screen.type("kill -9 %1; sh -c 'echo a$0; exec sleep 60' gain\n")
    screen.expect("again")
    screen.type("\x03")
    screen.expect("^C")
    screen.type("echo code=$?; exit 4\n")
    assert screen.finish() == 4
    assert "code=130" in screen.text


def test_the_job_ends_with_its_terminal_or_its_grun(queue):
    for options in ([], ["--pty"]):
        for kill in (False, True):
            screen = Screen(queue, "grun", "-g2", *options, SLEEPER)
            screen.expect("ready")
            if kill:
                screen.process.kill()
            screen.hang_up()
            job = queue.ended(max(queue.states()))
            assert (job["state"], sleeper_is_alive(queue)) == ("Cancelled", False)
            assert "terminal went away" in job["detail"]

    blocker = queue.blocker("-g2")
    hung_up = Screen(queue, "grun", "-g1", "touch ran")
    hung_up.expect("grun: ")
    hung_up.hang_up()
    assert queue.job(blocker + 1)["state"] == "Cancelled"
    killed = queue.spawn("grun", "-g1", "touch ran", env={"TMPDIR": str(queue.root)})
    queue.until_state(blocker + 2, "Queued")
    killed.kill(), killed.communicate()
    queue.unblock(blocker)
    assert queue.ended(blocker + 2)["state"] == "Cancelled"
    assert not (queue.work / "ran").exists()


def test_it_lasts_through_restarts_and_hears_of_a_cancel(queue):
    running = queue.spawn("nohup", "grun", "-g2", "echo ready; cat; exit 6", stdin=subprocess.PIPE)
    assert running.stdout.readline() == "ready\n"
    running.send_signal(signal.SIGHUP)
    waiting = queue.spawn("grun", "-g1", SLEEPER)
    queue.until_state(2, "Queued")
    queue.kill_daemon()
    assert running.communicate("while away\n")[0] == "while away\n"
    assert running.returncode == 6
    queue.run("gflowd", "start")
    assert waiting.stdout.readline() == "ready\n"
    assert queue.job(1)["exit_code"] == 6
    queue.run("gflowd", "restart")
    queue.run("gcancel", "2")
    assert "it was cancelled" in waiting.communicate()[1]
    assert waiting.returncode == 143
    until(lambda: not sleeper_is_alive(queue))
