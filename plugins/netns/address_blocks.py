"""Gives each home its own block of the address pool, in which each slot has one host-side address."""

from ipaddress import IPv4Network
from pathlib import Path

from agentenv_host.plugin.errors import CapacityError
from agentenv_host.plugin.runtime import RUNTIME_ROOT, all_homes_locked
from agentenv_plugins.netns.settings import BLOCK_PREFIX_LENGTH

_CLAIMS = RUNTIME_ROOT / "address-blocks"


def claim(runtime: Path, pool: IPv4Network) -> IPv4Network:
    """Returns the home's block. An existing claim is kept even if the pool has changed, since sandboxes use it.

    The claim is a symlink to the runtime folder, and expires when that is unmounted.
    """
    with all_homes_locked():
        _CLAIMS.mkdir(exist_ok=True)
        for link in _CLAIMS.iterdir():
            if link.readlink() == runtime:
                return IPv4Network((link.name, BLOCK_PREFIX_LENGTH))
        for block in pool.subnets(new_prefix=BLOCK_PREFIX_LENGTH):
            link = _CLAIMS / str(block.network_address)
            if not (link.is_symlink() and link.readlink().is_mount()):
                link.unlink(missing_ok=True)
                link.symlink_to(runtime)
                return block
    raise CapacityError(f"other homes have taken all of {pool}", hint="widen netns.address_pool")


def release(runtime: Path) -> None:
    with all_homes_locked():
        for link in _CLAIMS.glob("*"):
            if link.readlink() == runtime:
                link.unlink()
