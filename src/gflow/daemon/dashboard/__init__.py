"""What the dashboard shows, gathered in turns so that the scheduler goes on."""
