"""Who is calling, by the kernel's word, and whether they may."""

import os
import pwd
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import web

from gflow import sockets

_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For")


class Caller(NamedTuple):
    uid: int
    is_admin: bool


def _peer_uid(request: web.Request) -> int | None:
    wrapped = request.get_extra_info("socket")
    if wrapped is None or wrapped.fileno() < 0:
        return None
    connection = socket.socket(fileno=wrapped.fileno())
    try:
        return sockets.peer_uid(connection)
    finally:
        connection.detach()


def _account(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _refuse(reason: str) -> web.HTTPForbidden:
    # As text: a stock client would take a JSON error for a job.
    return web.HTTPForbidden(text=f"Refused: {reason}")


def check_origin(request: web.Request) -> None:
    """A browser lends its user's uid to every page, and a proxy lends its own to every caller."""
    headers = request.headers
    host = headers.get("Host")
    try:
        is_ours = host is None or sockets.is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_ours = False
    if not is_ours:
        raise _refuse(f"the Host {host!a} is not this machine; use localhost")
    if headers.get("Origin", f"http://{host}") != f"http://{host}" or headers.get("Sec-Fetch-Site") == "cross-site":
        raise _refuse("the request comes from another site")
    if any(name in headers for name in _PROXY_HEADERS):
        raise _refuse("the request comes through a proxy, so its sender is unknown; connect directly")


def caller(request: web.Request) -> Caller:
    uid, own = _peer_uid(request), os.geteuid()
    if uid is None:
        raise _refuse("the caller's account cannot be determined; connect over the daemon's Unix socket")
    if uid not in (own, 0):
        raise _refuse(
            f"this daemon serves only {_account(own)}, not {_account(uid)};"
            " to run your own, set another daemon.port in your gflow.toml and run gflowd start"
        )
    return Caller(uid, is_admin=True)
