"""Starts, finds and stops the processes that outlive the agent."""
