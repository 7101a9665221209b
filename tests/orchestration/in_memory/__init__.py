"""Providers that keep a whole host in one `HostState`, which outlives any agent that runs on it.

They refuse what their interfaces forbid, and guests' memory and disks hold values that captures and restores carry.

Storage passes StorageSuite, density passes DensitySuite, and all of them pass ProviderSuite. The other suites cannot
apply. VmmSuite boots a Linux kernel and runs commands in it. The network suites send packets through a TAP device.
The proxy and image providers are placeholders that do no work, the filesystem and guest providers make only what an
empty drive and `agentenv setup` need, and there is no store or cluster. Supervisors and jailers have no suite of their
own. The builder is the real one.
"""
