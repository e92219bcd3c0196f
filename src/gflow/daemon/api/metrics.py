"""The route that Prometheus scrapes."""

import asyncio
import sys
from importlib import import_module

from aiohttp import web

from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE
from gflow.daemon.meters import Meters

routes = web.RouteTableDef()

_METERS = web.AppKey("meters", Meters)


def set_up(app: web.Application) -> None:
    app[_METERS] = meters = Meters()
    app[SERVICE].engine.observers.add(meters.observe)


@routes.get("/metrics")
@described("Metrics in Prometheus's text format", reply=str, media="text/plain")
async def scrape(request: web.Request) -> web.Response:
    if "prometheus_client" not in sys.modules:  # it is slow to import, and most daemons are never scraped
        await asyncio.to_thread(import_module, "prometheus_client")
    from gflow.daemon.api.metric_forms import exposition

    text = exposition(request.app[SERVICE].engine, request.app[_METERS])
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
