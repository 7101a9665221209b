"""Each benchmark compares us with a baseline taken in the same run, on the same host."""
