"""Services, with the real JupyterLab, TensorBoard, debugpy and py-spy."""

import json
import re
import socket
import sys
import urllib.request
from contextlib import closing
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest

from tests.support.lab import BIN, until
from tests.support.releases import ROOT
from tests.support.server import Server

GET = "import os, urllib.request as r; print(r.urlopen('http://localhost:' + os.environ['GFLOW_SERVER_PORT']).status)"


def needs(name):
    return pytest.mark.skipif(not find_spec(name), reason=f"{name} is not installed; make install brings it")


def status_of(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


def test_clients_start_once_the_service_listens_and_it_ends_with_them(queue):
    command = (
        "until [ -e go ]; do sleep 0.02; done; test $GFLOW_PORT = {port} && python -m http.server -b localhost {port}"
    )
    server = queue.submit("--serve", "--stop-with-dependents", command)
    client = queue.submit("--array", "1-2", "--depends-on", f"ready:{server}", sys.executable, "-c", GET)
    queue.until_state(server, "Running")
    queue.run("gflowd", "restart")
    assert f"ready:{server}" in queue.out("gjob", "why", client)
    (queue.work / "go").touch()
    queue.run("gjob", "wait", server, f"sweep:{client}")
    assert (queue.log(client), queue.log(client + 1)) == ("200\n", "200\n")


LOADS = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if os.path.exists("loaded") else 503 if self.path == "/health" else 404)
        self.end_headers()
http.server.HTTPServer(("localhost", int(os.environ["GFLOW_PORT"])), Handler).serve_forever()
"""


def test_a_client_waits_while_the_server_answers_503_and_without_one_the_server_is_asked_nothing(queue):
    server = queue.submit("--serve", sys.executable, "-c", LOADS)
    queue.run("gjob", "open", server)
    assert queue.log(server) == ""
    client = queue.submit("--depends-on", f"ready:{server}", sys.executable, "-c", GET)
    until(lambda: queue.log(server).count(" 503 ") >= 2, "the server to be asked twice")
    assert queue.job(client)["state"] == "Queued"
    (queue.work / "loaded").touch()
    assert queue.output(client) == "200\n"


def reaches(server, user, port):
    return server.run("bash", "-c", f"echo >/dev/tcp/127.0.0.1/{port}", user=user, code=None).returncode == 0


def test_only_its_owner_and_root_reach_a_service_unless_it_is_public(server):
    server.start()
    command = "--serve", "/usr/bin/python3 -m http.server {port}"
    private, public = server.submit(*command, user="owner"), server.submit("--public", *command, user="owner")
    assert "Every account" not in server.run("gjob", "open", private, user="owner").stderr
    assert "Every account" in server.run("gjob", "open", public, user="other").stderr
    assert "closed to you" in server.refused("gjob", "open", private, user="other")
    port = server.job(private)["port"]
    for change in ("status", "stop", "start"):
        server.run("gflowd", change)
        assert [reaches(server, user, port) for user in ("owner", "root", "other", "admin")] == [
            True,
            True,
            False,
            False,
        ]
    assert reaches(server, "other", server.job(public)["port"])
    assert re.search(r"ok +services", server.out("gflow", "doctor", code=None))
    server.run("gcancel", private)
    until(lambda: f"dport {port} meta skuid {{ 0, 61001" not in server.out("/usr/sbin/nft", "list", "ruleset"))


def test_where_ports_cannot_be_closed_doctor_and_open_say_so():
    with closing(Server([("mount", "--bind", "/dev/null", "/usr/sbin/nft")])) as server:
        job = server.start().submit("--serve", "/usr/bin/python3 -m http.server {port}", user="owner")
        assert "nft is not installed" in server.run("gjob", "open", job, user="owner").stderr
        assert re.search(r"off +services: +every account", server.out("gflow", "doctor", code=None))


def test_what_cannot_be_opened_says_why(queue):
    assert "--serve" in queue.refused("gjob", "open", queue.submit("true"))
    broken = queue.submit("--serve", sys.executable, "-m", "jupyterlabb")
    assert "No module named" in queue.run("gjob", "open", broken, code=1).stderr
    assert "another name" in queue.refused("gbatch", "--serve", "--param", "port=1", "echo {port}")


@needs("jupyterlab")
def test_jupyterlab_opens_with_its_token(queue):
    job = queue.submit("-g1", "--serve", "jupyter", "lab", "--no-browser", "--allow-root", "--port", "{port}")
    opened = queue.run("gjob", "open", job)
    url, port = urlsplit(opened.stdout.strip()), queue.job(job)["port"]
    assert (url.port, url.path, f"-L {port}:localhost:{port}" in opened.stderr) == (port, "/lab", True)
    kernels = f"http://localhost:{port}/api/kernels"
    assert (status_of(f"{kernels}?{url.query}"), status_of(kernels)) == (200, 403)


@needs("tensorboard")
def test_a_public_tensorboard_opens_with_a_warning_that_it_has_no_password(queue):
    job = queue.submit("--serve", "--public", "tensorboard --logdir . --load_fast false --port {port}")
    opened = queue.run("gjob", "open", job)
    assert (status_of(opened.stdout.strip()), "Every account on the server" in opened.stderr) == (200, True)


@needs("debugpy")
def test_an_editor_can_attach_to_the_debugger_of_the_recipe(queue):
    (queue.work / "train.py").write_text("import os; print('on GPU', os.environ['CUDA_VISIBLE_DEVICES'])")
    page = (ROOT / "docs" / "interactive.md").read_text()
    queue.run("sh", "-c", re.search(r"gbatch .*debugpy.*", page)[0])
    port = urlsplit(queue.out("gjob", "open", 1).strip()).port
    with socket.create_connection(("localhost", port)) as editor, editor.makefile("rb") as replies:
        steps = [("initialize", {"adapterID": "python"}), ("attach", {"justMyCode": True}), ("configurationDone", {})]
        for number, (command, arguments) in enumerate(steps, 1):
            body = json.dumps({"seq": number, "type": "request", "command": command, "arguments": arguments})
            editor.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
            while command == "attach":
                size = int(replies.readline().split()[1])
                if json.loads(replies.read(size + 2)).get("event") == "initialized":
                    break
        assert "on GPU 0" in queue.until_logged(1, "on GPU")


@pytest.mark.skipif(not (BIN / "py-spy").exists(), reason="py-spy is not installed; make install brings it")
def test_py_spy_sees_the_jobs_stack(queue):
    (queue.work / "train.py").write_text("import time\ndef epoch(): print('up'); time.sleep(600)\nepoch()")
    job = queue.submit("python", "train.py")
    queue.until_logged(job, "up")
    pid = until(lambda: re.search(r"(\d+)=.*python.* train.py", queue.out("gjob", "show", job)), "its process")[1]
    assert "epoch (train.py" in queue.out("gjob", "exec", job, "py-spy", "dump", "--pid", pid)
