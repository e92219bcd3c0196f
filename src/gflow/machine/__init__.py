"""What this host has and is doing."""
