from contextlib import closing

import pytest

from gflow.store import outbox
from gflow.store.database import Store


@pytest.fixture
def store(tmp_path):
    with closing(Store(str(tmp_path / "gflow.db"))) as store:
        yield store


def test_full_endpoint_loses_its_oldest_and_no_other_loses_any(store):
    assert not outbox.add(store, "up", [b"kept"], after=0)
    assert not outbox.add(store, "down", [b"%d" % n for n in range(outbox.MAX_PENDING)], after=0)
    assert outbox.add(store, "down", [b"new", b"newer"], after=0)
    assert outbox.pending(store) == {"up": 1, "down": outbox.MAX_PENDING}
    assert outbox.following(store, "down", 0) == (3, b"2")
    assert outbox.add(store, "flooded", [b"x"] * (3 * outbox.MAX_PENDING), after=0)
    assert outbox.pending(store)["flooded"] == outbox.MAX_PENDING


def test_letters_share_the_fate_of_their_step_and_numbers_never_go_back(store):
    outbox.add(store, "a", [b"undone"], after=0)
    store.rollback()
    assert outbox.following(store, "a", 0) is None
    outbox.add(store, "a", [b"first"], after=0)
    store.commit()
    outbox.remove(store, [("a", 1)])
    outbox.add(store, "a", [b"second"], after=1)
    assert outbox.following(store, "a", 1) == (2, b"second")
    assert outbox.pending(store) == {"a": 1}


def test_removal_is_not_synced_and_the_next_commit_is(store):
    statements = []
    store.connection.set_trace_callback(statements.append)
    outbox.remove(store, [("a", 1)])
    assert statements.index("PRAGMA synchronous = NORMAL") < statements.index("COMMIT")
    store.connection.execute("DROP TABLE outbox")
    with pytest.raises(Exception, match="no such table"):
        outbox.remove(store, [("a", 1)])
    assert store.connection.execute("PRAGMA synchronous").fetchone() == (2,)
