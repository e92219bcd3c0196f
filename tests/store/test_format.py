"""A database of each format opens whole. `formats/N.sql` is a dump of one, and `N.json` what its daemon answered."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gflow.store import schema
from gflow.store.database import Store

FORMATS = Path(__file__).with_name("formats")
VERSIONS = range(1, len(schema.MIGRATIONS) + 1)


def create(path, version):
    with closing(sqlite3.connect(path)) as database:
        database.executescript((FORMATS / f"{version}.sql").read_text())


def as_far_as(found, expected):
    """A later release may add keys to a reply."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {key: as_far_as(found.get(key), value) for key, value in expected.items()}
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return list(map(as_far_as, found, expected))
    return found


@pytest.mark.parametrize("version", VERSIONS)
def test_database_is_served_as_it_was_and_its_held_job_runs(lab, version):
    lab.state.mkdir(parents=True)
    create(lab.state / "gflow.db", version)
    lab.start()
    answers = json.loads((FORMATS / f"{version}.json").read_text())
    for route, expected in answers.items():
        assert as_far_as(lab.get(route), expected) == expected
    lab.run("gjob", "release", 9)
    assert (lab.output(9), lab.job(9)["gpu_ids"]) == ("variable \udcff \udcff\n", [1])
    assert lab.submit("true") == len(answers["/jobs"]) + 1


@pytest.mark.parametrize("version", VERSIONS)
def test_migrated_and_new_databases_have_one_schema(tmp_path, version):
    create(tmp_path / "old.db", version)
    schemas = []
    for name in ("old.db", "new.db"):
        with closing(Store(os.fspath(tmp_path / name))) as store:
            schemas.append(sorted(store.connection.execute("SELECT name, sql FROM sqlite_master")))
    assert schemas[0] == schemas[1]


def test_migration_that_fails_leaves_the_database_as_it_was(tmp_path, monkeypatch):
    path = os.fspath(tmp_path / "gflow.db")
    create(path, 1)
    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, "DELETE FROM jobs; DROP TABLE missing;"))
    with pytest.raises(Exception, match="no such table"):
        Store(path)
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, "ALTER TABLE jobs ADD COLUMN more TEXT;"))
    with closing(Store(path)) as store:
        assert store.next_id == 11
        assert store.connection.execute("PRAGMA user_version").fetchone()[0] == len(released) + 1
