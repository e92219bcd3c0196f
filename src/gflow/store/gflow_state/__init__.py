"""gflow's saved state, read into our model. Nothing here changes a file of gflow's."""
