"""gbatch: submit jobs."""
