"""Memory density: free page reporting, and a controller that takes back what reporting leaves."""
