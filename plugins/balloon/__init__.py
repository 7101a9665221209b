"""Memory density: free page reporting, and a balloon controller that reclaims what reporting misses."""
