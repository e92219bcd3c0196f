"""What works with the engine: storing outcomes, selecting jobs, waiting for them and measuring them."""
