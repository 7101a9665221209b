"""Sandboxes: their lifecycle, their records, and the VMs that run them."""
