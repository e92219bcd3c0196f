"""How a job runs. `interface.Backend` is all that the daemon knows of it."""
