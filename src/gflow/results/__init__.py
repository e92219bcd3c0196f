"""What jobs come to: the sources of their metrics, their curves, the best run, stopping rules and causes of failure."""
