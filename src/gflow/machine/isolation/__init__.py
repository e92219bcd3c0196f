"""What keeps a job to its memory, cores and devices. Standard library only."""
