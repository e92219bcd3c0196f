"""What each kind of event does to the queue. `scheduler/core.py` has the table that picks the handler."""
