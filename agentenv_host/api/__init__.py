"""E2B's control API. Handlers parse, call the orchestrator and render; they decide nothing."""
