"""Talking to the daemon. It knows only the wire, and imports little: every command starts here."""
