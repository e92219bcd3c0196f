"""The route that tries the endpoints of notifications."""

from aiohttp import web
from msgspec import Struct

from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, body, reply
from gflow.daemon.notifications.notifier import Trial
from gflow.model.notifications import check_wishes

routes = web.RouteTableDef()


class TrialRequest(Struct, forbid_unknown_fields=True):
    to: str | None = None
    """Gets the mail, in place of each mail endpoint's own addresses."""


@routes.post("/notifications/test")
@described("Send a test message to each endpoint, once", body=TrialRequest, reply=list[Trial])
async def try_endpoints(request: web.Request) -> web.Response:
    wanted = await body(request, TrialRequest)
    to = () if wanted.to is None else (wanted.to,)
    check_wishes(to, ())
    return reply(await request.app[SERVICE].notifier.try_all(to))
