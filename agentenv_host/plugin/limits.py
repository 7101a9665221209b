"""Checks of the host's limits, for a provider's `checks_for`."""

from pathlib import Path

from agentenv_host.plugin.provider import Check, Demand

SYSCTLS = Path("/proc/sys")
OWN_FILES = 256
"""For what a service has open with no sandbox at all, with room to spare."""


def files_check(demand: Demand, service: str, files_per_sandbox: int) -> Check:
    needed = OWN_FILES + files_per_sandbox * demand.sandboxes
    need = f"{needed} descriptors for {service}, {files_per_sandbox} a sandbox; the limit is {demand.max_files}"
    return Check(need, needed <= demand.max_files, demand.max_files_fix.format(needed))


def sysctl_check(key: str, needed: int, purpose: str, *, optional: bool = False) -> Check:
    """`purpose` follows the number, as in "for the block server"."""
    path = SYSCTLS.joinpath(*key.split("."))
    return setting_check(key, int(path.read_text()) if path.exists() else None, needed, purpose, optional=optional)


def setting_check(key: str, value: int | None, needed: int, purpose: str, *, optional: bool = False) -> Check:
    """The same for a sysctl whose value comes from elsewhere. None means that its module is not loaded."""
    need = f"{key} of {needed} {purpose}; {'its module is not loaded' if value is None else f'it is {value}'}"
    fix = f"sysctl -w {key}={needed}, and put that in /etc/sysctl.d/90-local.conf"
    if value is None:
        fix = "agentenv install, which loads it at each boot; or look again once a sandbox has run"
    return Check(need, value is not None and needed <= value, fix, optional=optional or value is None)
