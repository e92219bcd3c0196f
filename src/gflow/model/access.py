"""Who acts, and the tokens by which someone may be known from afar."""

from msgspec import Struct


class Actor(Struct, frozen=True):
    uid: int
    account: str
    is_admin: bool = False


ROOT = Actor(0, "root", is_admin=True)


class Token(Struct, frozen=True):
    id: int
    uid: int
    digest: str
    """SHA-256 is enough, since a token is random and long."""
    label: str
    created_at: float
