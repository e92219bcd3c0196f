"""Where a job fits: which GPUs are in service, what is free, and what reservations leave."""
