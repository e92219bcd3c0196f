"""Jobs' logs."""
