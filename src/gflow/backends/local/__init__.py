"""Jobs on this machine.

`backend` and what it imports run in the daemon. `launcher`, `shepherd` and what they import run outside it, outlive
it, and use the standard library alone; so does `viewer`. `protocol` is what the two sides share.
"""
