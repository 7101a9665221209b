"""Volumes: disks that outlive sandboxes, behind E2B's routes."""
