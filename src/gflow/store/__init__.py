"""What is kept on disk: one SQLite database, written by one connection."""
