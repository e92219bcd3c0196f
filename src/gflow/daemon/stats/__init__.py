"""Usage statistics over the history, for `gstats`."""
