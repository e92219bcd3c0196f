"""Posting notices as JSON."""

from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec

from gflow import __version__, sockets
from gflow.daemon.notifications import wording
from gflow.daemon.notifications.endpoint import Endpoint, Undelivered, asked_wait, connection_fault
from gflow.daemon.notifications.notices import Notice, OutboxMessage
from gflow.daemon.notifications.settings import WebhookSettings

_HEADERS = {"Content-Type": "application/json", "User-Agent": f"gflow/{__version__}/webhooks"}
_TOO_MANY_REQUESTS = 429


def _with_text(notice: Notice) -> Notice:
    """Slack and its like show that key, and refuse a message without it."""
    text = notice.text or wording.for_chat(f"{wording.subject(notice)}\n{wording.body(notice)}".rstrip())
    return msgspec.structs.replace(notice, text=text)


class Webhook(Endpoint):
    is_read_by_people = False

    def __init__(self, name: str, settings: WebhookSettings) -> None:
        url = urlsplit(settings.url.strip())
        super().__init__(name, settings, url._replace(netloc=url.netloc.rpartition("@")[2]).geturl())
        self._settings, self._is_secure = settings, url.scheme == "https"
        given = {header.lower() for header in settings.headers}
        self._headers = {key: value for key, value in _HEADERS.items() if key.lower() not in given} | settings.headers
        host = url.hostname or ""
        self._proxy = None if sockets.is_loopback(host) or proxy_bypass(host) else getproxies().get(url.scheme)
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _send(self, message: OutboxMessage, log_tail: str | None) -> str:
        tls = await self._tls_context(self._settings.ca_file) if self._is_secure else True
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        try:
            async with self._session.post(
                self._settings.url.strip(),
                data=msgspec.json.encode(_with_text(message.notice)),
                headers=self._headers,
                allow_redirects=False,  # it would take the headers elsewhere, or turn the POST into a GET
                proxy=self._proxy,
                ssl=tls,
            ) as response:
                status, asked = response.status, response.headers.get("Retry-After", "")
        except aiohttp.InvalidURL:
            raise Undelivered("its URL, or the proxy's, is not valid", is_final=True) from None
        except aiohttp.ClientError as error:
            raise Undelivered(connection_fault(error)) from None
        if 200 <= status < 300:
            return f"HTTP {status}"
        raise Undelivered(
            f"HTTP {status}" + ("; redirects are not followed" if status < 400 else ""),
            is_final=status < 500 and status != _TOO_MANY_REQUESTS,
            wait_secs=asked_wait(asked),
        )
