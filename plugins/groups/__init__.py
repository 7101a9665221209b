"""Pauses, resumes or kills all the sandboxes that have some metadata."""
