"""Template builds: a recipe of steps, run inside a VM, each cached as a layer."""
