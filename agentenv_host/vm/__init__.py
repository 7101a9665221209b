"""Gives a VM its resources, and starts, captures and stops it. It knows nothing of sandboxes or templates."""
