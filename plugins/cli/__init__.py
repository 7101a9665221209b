"""The commands that are clients of a running agent. Those that set up and run a host are in the core."""
