"""The API's description in OpenAPI 3.1, made from the router, the wire types and the docstrings of both."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, get_args
from uuid import UUID

import msgspec
from aiohttp import web

from gflow import __version__
from gflow.daemon.api.description import DESCRIPTIONS, JSON, Description, described
from gflow.daemon.api.exchange import reply
from gflow.daemon.api.schemas import wire

routes = web.RouteTableDef()

_Json = dict[str, Any]
_PATH_TYPES = {"id": wire.U32, "uuid": UUID}


class _Schemas:
    """Hands out empty schemas and fills them all at once, since msgspec names shared parts only within one call."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Any, _Json]] = []

    def of(self, kind: Any) -> _Json:
        self._wanted.append((kind, {}))
        return self._wanted[-1][1]

    def fill(self) -> _Json:
        kinds = [kind for kind, _ in self._wanted]
        schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
        for (_, blank), schema in zip(self._wanted, schemas, strict=True):
            blank.update(schema)
        return components


def _paths(resource: web.AbstractResource) -> Iterator[str]:
    """A resource with `{verb:a|b}` stands for one path for each verb."""
    pattern = resource.get_info().get("pattern")
    verbs = pattern and re.search(r"\(\?P<verb>([a-z|]+)\)", pattern.pattern)
    for verb in verbs[1].split("|") if verbs else [""]:
        yield resource.canonical.replace("{verb}", verb)


def _parameters(path: str, query: type[msgspec.Struct] | None, schemas: _Schemas) -> Iterator[_Json]:
    for name in re.findall(r"{(\w+)}", path):
        yield {"name": name, "in": "path", "required": True, "schema": schemas.of(_PATH_TYPES.get(name, str))}
    for field in msgspec.structs.fields(query) if query else ():
        members = get_args(field.type)
        # A query cannot say null: an optional parameter is left out.
        schema = schemas.of(members[0] if type(None) in members else field.type)
        if not field.required and field.default is not None:
            schema["default"] = field.default
        yield {"name": field.name, "in": "query", "required": field.required, "schema": schema}


def _operation(method: str, path: str, about: Description, schemas: _Schemas) -> _Json:
    success: _Json = {"description": "Success"}
    if about.media == JSON or (about.media and about.reply is str):
        success["content"] = {about.media: {"schema": schemas.of(about.reply)}}
    elif about.media:
        success["content"] = {about.media: {"x-itemSchema": schemas.of(about.reply)} if about.reply else {}}
    responses = {str(about.status): success, "default": {"$ref": "#/components/responses/Refusal"}}
    if about.dry_run_reply is not None:
        responses["200"] = {"description": "A dry run", "content": {JSON: {"schema": schemas.of(about.dry_run_reply)}}}
    if about.empty_404:
        responses["404"] = {"description": "There is none"}
    operation = {
        "operationId": "_".join([method, *re.findall(r"\w+", path)]),
        "summary": about.summary,
        "parameters": list(_parameters(path, about.query, schemas)),
        "responses": responses,
    }
    if about.body is not None:
        operation["requestBody"] = {"required": True, "content": {JSON: {"schema": schemas.of(about.body)}}}
    return operation


def _document(router: web.UrlDispatcher) -> _Json:
    schemas = _Schemas()
    paths: dict[str, _Json] = {}
    for route in router.routes():
        about, method = DESCRIPTIONS.get(route.handler), route.method.lower()
        if about is not None and route.resource is not None and method != "head":
            for path in _paths(route.resource):
                operation = paths.setdefault(path, {})[method] = _operation(method, path, about, schemas)
                if details := inspect.getdoc(route.handler):
                    operation["description"] = details
    refusal = {
        "description": "A refusal. As in gflow, some are plain text or null.",
        "content": {JSON: {"schema": schemas.of(wire.Error | None)}, "text/plain": {"schema": schemas.of(str)}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "pygflow", "version": __version__},
        "paths": dict(sorted(paths.items())),
        "components": {"responses": {"Refusal": refusal}, "schemas": schemas.fill()},
    }


@routes.get("/openapi.json")
@described("This description", reply=_Json)
async def document(request: web.Request) -> web.Response:
    return reply(_document(request.app.router))
