"""What every part of the agent shares: the settings, the home, the database, ids, logs and metrics."""
