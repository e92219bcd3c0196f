"""Keeping replies small enough for an agent's context, whatever the queue holds."""

import json
from collections.abc import Iterable
from typing import Any

from gflow.mcp.tool import Json

MAX_REPLY_BYTES = 128 << 10
_LIST_BYTES = 64 << 10
# The longest text and list to keep. Each pair is tried until the reply fits.
_CUTS = ((32_000, 1000), (4000, 1000), (400, 1000), (40, 1000), (400, 100), (100, 20), (40, 3))
_MOST_KEYS = 100  # more than any object of ours has, so only a job's parameters are cut


def encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def first_that_fit(items: Iterable[Json]) -> list[Json]:
    """At least one, so that paging always gets on."""
    kept: list[Json] = []
    size = 0
    for item in items:
        size += len(encoded(item))
        if kept and size > _LIST_BYTES:
            break
        kept.append(item)
    return kept


def _cut(value: Any, chars: int, items: int) -> Any:
    if isinstance(value, str):
        return value if len(value) <= chars else f"{value[: chars // 2]}…{value[-chars // 2 :]}"
    if isinstance(value, list):
        return [_cut(item, chars, items) for item in value[:items]]
    if isinstance(value, dict):
        kept = list(value.items())[: max(items, _MOST_KEYS)]
        return {_cut(key, chars, items): _cut(item, chars, items) for key, item in kept}
    return value


def bounded(reply: Json) -> bytes:
    """The reply as JSON. If it is too large, long texts lose their middle, then long lists their end."""
    data = encoded(reply)
    for chars, items in _CUTS:
        if len(data) <= MAX_REPLY_BYTES:
            break
        data = encoded(_cut(reply, chars, items) | {"truncated": True})
    return data
