"""Putting what a request would submit or change before the site's own rules."""

import msgspec
from aiohttp import web

from gflow.daemon.api.exchange import SERVICE
from gflow.daemon.server import identity

_SECRET = ("environment", "variables", "script_text")


async def ask_the_site(request: web.Request, kind: str, user: str, fields: msgspec.Struct, **more: object) -> None:
    service = request.app[SERVICE]
    if service.settings.hooks.submit is not None:
        job = {name: value for name, value in msgspec.to_builtins(fields).items() if name not in _SECRET}
        asked = {"kind": kind, "user": user, "job": job, **more}
        await service.hooks.check_submission(identity.caller(request).uid, asked)
