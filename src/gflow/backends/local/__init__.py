"""Jobs on this machine.

`backend` and what it imports run in the daemon. `launcher` and `shepherd/` run outside it, outlive it, and use the
standard library alone; so does `viewer`. `protocol` and `record` are what the two sides share.
"""
