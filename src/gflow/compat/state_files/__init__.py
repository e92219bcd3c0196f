"""gflow's saved state, read into our model. Nothing here changes a file of gflow's."""

SNAPSHOTS = ("state.msgpack", "state.json")
JOURNAL = "state.journal.jsonl"
FILES = (*SNAPSHOTS, JOURNAL)
