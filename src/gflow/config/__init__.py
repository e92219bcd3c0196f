"""Where things are and what the configuration says, for commands and the daemon alike."""
