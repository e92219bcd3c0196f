"""The routes that serve the dashboard's files."""

from functools import cache
from pathlib import Path

from aiohttp import web

import gflow
from gflow.daemon.api.description import described
from gflow.model.errors import NotFound

routes = web.RouteTableDef()

_ROOT = Path(gflow.__file__).with_name("web")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser itself then refuses to read any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Frame-Options": "DENY",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, Path]:
    """A request chooses among these, and never becomes a path."""
    return {path.relative_to(_ROOT).as_posix(): path for path in _ROOT.rglob("*") if path.suffix in _TYPES}


@routes.get("/ui")
@routes.get("/ui/{path:.*}")
@described("The dashboard: its files under static/, and its page at every other path", media="*/*")
async def dashboard_file(request: web.Request) -> web.FileResponse:
    folder, _, name = request.match_info.get("path", "").partition("/")
    file = _files().get(name if folder == "static" else "index.html")
    if file is None:
        raise NotFound(f"The dashboard has no file {name!a}")
    return web.FileResponse(file, headers={"Content-Type": f"{_TYPES[file.suffix]}; charset=utf-8", **_HEADERS})
