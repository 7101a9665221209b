"""What `agentenv setup` builds from Debian's packages: the guest's kernel and tools, and the `base` template."""
