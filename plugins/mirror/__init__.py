"""Nodes of a cluster get the chunks of lazy layers from each other, and only the first asks the origin."""
