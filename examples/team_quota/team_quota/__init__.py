"""An example plugin: a quota for each team, and a network with no way out."""
