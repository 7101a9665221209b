"""Networking: a network namespace for each VM, with its own firewall and resolver, behind the host's NAT."""
