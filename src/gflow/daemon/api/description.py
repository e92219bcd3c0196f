"""What a route takes and gives, said beside its handler. /openapi.json is made from this."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

JSON = "application/json"


class Description(NamedTuple):
    summary: str
    query: type[Struct] | None
    body: Any
    reply: Any
    status: int
    media: str | None
    empty_404: bool
    checks_rights: bool
    dry_run_reply: Any


DESCRIPTIONS: dict[object, Description] = {}


def described(
    summary: str,
    *,
    query: type[Struct] | None = None,
    body: Any = None,
    reply: Any = None,
    status: int = 200,
    media: str | None = JSON,
    empty_404: bool = False,
    checks_rights: bool = False,
    dry_run_reply: Any = None,
) -> Callable[[_Handler], _Handler]:
    """For a stream, `reply` is the type of each item. With no `media`, the reply has no body.

    A route that changes anything is for administrators, unless it `checks_rights` itself.
    """

    def note(handler: _Handler) -> _Handler:
        DESCRIPTIONS[handler] = Description(
            summary, query, body, reply, status, media, empty_404, checks_rights, dry_run_reply
        )
        return handler

    return note
