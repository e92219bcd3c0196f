"""What exists only for gflow's sake: its state files, the jobs that it left running, and its lock."""
