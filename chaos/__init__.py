"""A seeded workload under faults, judged by what its jobs wrote. `make chaos` runs it."""
