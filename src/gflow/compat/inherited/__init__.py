"""Jobs that gflow's daemon began, seen to their end."""
