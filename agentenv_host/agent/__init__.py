"""Chooses the providers, wires the parts together, and starts and stops them."""
