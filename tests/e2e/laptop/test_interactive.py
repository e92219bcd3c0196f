import signal
import urllib.request

from tests.support.screen import Screen


def test_an_allocation_has_the_login_environment_and_survives_a_dropped_link(laptop, far, sshd):
    far.write("owner", ".profile", "export FROM_PROFILE=yes\n")
    screen = Screen(laptop, "galloc", "-g1")
    screen.expect("gjob exec 1")
    screen.type("echo $FROM_PROFILE-$CUDA_VISIBLE_DEVICES\n")
    screen.expect("yes-0")
    sshd.stop()
    screen.hang_up()
    sshd.start()
    assert laptop.run("gjob", "exec", 1, "cat; id -un; exit 3", input="in\n", code=3).stdout == "in\nowner\n"
    assert laptop.out("grun", "echo $FROM_PROFILE") == "yes\n"


def test_open_makes_the_tunnel_to_a_service_and_to_its_retry(laptop, far):
    far.write("owner", "index.html", "from the server")
    job = laptop.submit(
        "--serve", "--max-retries", 1, "--chdir", ".", "/usr/bin/python3 -m http.server -b 127.0.0.1 {port}"
    )
    opened = laptop.spawn("gjob", "open", job)
    urls = set()
    for is_retry in (False, True):
        if is_retry:
            laptop.run("gjob", "signal", job, "KILL")
        urls.add(url := opened.stdout.readline().strip())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            assert reply.read() == b"from the server"
    assert len(urls) == 1
    opened.send_signal(signal.SIGINT)
    opened.communicate()
    assert (opened.returncode, far.job(job + 1)["state"]) == (130, "Running")
