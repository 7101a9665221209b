"""What the host can hold: measuring it, admitting VMs, and making room."""
