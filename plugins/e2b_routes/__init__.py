"""E2B's routes for sandboxes that its SDKs do not call: logs, batch metrics and refreshes."""
