"""Real servers on loopback that take notifications, and can be made to refuse or to hang."""

import json
import logging
import ssl
import threading
import time
from contextlib import suppress
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.lab import free_port, until

HANG = "hang"
USER, PASSWORD = "postbox", "s3cret/pass"

logging.getLogger("mail.log").setLevel(logging.CRITICAL)


def certified(ca_file):
    """A server's TLS context, whose authority is written to the file."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    return context


class Post(NamedTuple):
    headers: dict
    body: dict
    at: float


class Receiver:
    """Answers with `script`'s statuses in turn, and then with `status`."""

    def __init__(self, status=200, script=(), tls=None, is_up=True):
        self.status, self.script, self.posts, self._tls = status, list(script), [], tls
        self.port, self._server, self._closing = free_port(), None, threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/hook/t0ken"
        if is_up:
            self.start()

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = receiver.script.pop(0) if receiver.script else receiver.status
                receiver.posts.append(Post(dict(self.headers), body, time.monotonic()))
                if status == HANG:
                    receiver._closing.wait()
                    return
                with suppress(OSError):
                    self.send_response(status)
                    self.send_header("Location", "/elsewhere")
                    self.send_header("Retry-After", "2" if status == 429 else "0")
                    self.end_headers()

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", self.port), Handler)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._closing.set()
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def bodies(self, event=None, job=None):
        found = [post.body for post in self.posts if event in (None, post.body.get("event"))]
        return [body for body in found if job in (None, body.get("job", {}).get("id"))]

    def wait(self, event=None, job=None):
        return until(lambda: self.bodies(event, job), f"{event} of job {job}")[-1]


class Delivered(NamedTuple):
    to: list
    subject: str
    text: str
    headers: list
    is_secure: bool
    is_logged_in: bool


class MailServer:
    """`refusals` has, for an address, the answers to give before it is accepted."""

    def __init__(self, starttls=None, tls=None, login=False):
        self.mails, self.refusals, self.asked, self.port, self._is_tls = [], {}, [], free_port(), bool(tls)
        self._controller = Controller(
            self,
            "127.0.0.1",
            self.port,
            server_hostname="mail.test",
            ssl_context=tls,
            tls_context=starttls,
            require_starttls=bool(starttls),
            authenticator=self._authenticate,
            auth_required=login and not tls,  # aiosmtpd counts only STARTTLS as TLS
            auth_require_tls=not tls,
        )
        self._controller.start()

    def close(self):
        self._controller.stop()

    def _authenticate(self, server, session, envelope, mechanism, data):
        return AuthResult(success=(data.login, data.password) == (USER.encode(), PASSWORD.encode()), handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.asked.append(address)
        if self.refusals.get(address):
            return self.refusals[address].pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        message = message_from_bytes(envelope.content, policy=policy.default)
        text, is_secure = message.get_content().replace("\r\n", "\n"), self._is_tls or bool(session.ssl)
        self.mails.append(
            Delivered(envelope.rcpt_tos, message["Subject"], text, message.keys(), is_secure, session.authenticated)
        )
        return "250 OK"

    def sent_to(self, address):
        return [mail for mail in self.mails if address in mail.to]

    def wait(self, address, words=""):
        def found():
            return [mail for mail in self.sent_to(address) if words in mail.subject]

        return until(found, f"mail about {words!r} to {address}")[-1]
