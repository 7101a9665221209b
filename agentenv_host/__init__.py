"""Micro-VM sandboxes for agentic RL, behind the E2B API."""
