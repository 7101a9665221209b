"""Runs the processes that outlive the agent: as transient systemd units, or detached where there is no systemd."""
