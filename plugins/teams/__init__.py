"""Teams' API keys, their quotas, their use in the metrics, and the audit log."""
