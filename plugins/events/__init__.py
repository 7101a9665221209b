"""Lifecycle events that outlast the agent, and webhooks that deliver them."""
