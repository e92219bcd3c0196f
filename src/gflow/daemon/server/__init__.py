"""Listening for connections, and finding out who is calling."""
