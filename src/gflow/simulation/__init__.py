"""`gflow simulate`: work replayed through the real scheduler, on a virtual clock."""
