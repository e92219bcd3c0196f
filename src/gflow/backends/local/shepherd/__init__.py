"""The process that supervises one run. It outlives the daemon, and uses the standard library alone."""
