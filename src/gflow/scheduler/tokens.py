"""Who may make and revoke which tokens."""

from gflow.model.access import Token
from gflow.model.errors import Conflict, Forbidden, NotFound
from gflow.model.limits import MAX_TOKENS_PER_ACCOUNT
from gflow.scheduler.books import Books
from gflow.scheduler.events import CreateToken, RevokeToken


def create(books: Books, event: CreateToken, now: float) -> None:
    controls = books.controls
    if event.by.uid not in (event.uid, 0, books.policy.daemon_uid):
        raise Forbidden("A token acts as its account, so only that account or the daemon's own can create one")
    if sum(token.uid == event.uid for token in controls.tokens) >= MAX_TOKENS_PER_ACCOUNT:
        raise Conflict(f"An account can have {MAX_TOKENS_PER_ACCOUNT} tokens; revoke one with gctl token revoke")
    token = books.out.token = Token(controls.next_token_id, event.uid, event.digest, event.label, now)
    books.set_controls(tokens=(*controls.tokens, token), next_token_id=token.id + 1)


def revoke(books: Books, event: RevokeToken, now: float) -> None:
    token = next((token for token in books.controls.tokens if token.id == event.token), None)
    if token is None:
        raise NotFound(f"Token {event.token} not found; see gctl token list")
    if token.uid != event.by.uid and not event.by.is_admin:
        raise Forbidden(f"Token {token.id} is another account's; only that or an administrator can revoke it")
    books.set_controls(tokens=tuple(other for other in books.controls.tokens if other is not token))
    books.out.token = token
