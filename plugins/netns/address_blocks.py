"""The addresses that the host knows sandboxes by: one a slot, from a block that no other home has."""

from ipaddress import IPv4Network
from pathlib import Path

from agentenv_host.plugin.errors import CapacityError
from agentenv_host.plugin.runtime import RUNTIME_ROOT, all_homes_locked
from agentenv_plugins.netns.settings import BLOCK_PREFIX_LENGTH

_CLAIMS = RUNTIME_ROOT / "address-blocks"


def claim(runtime: Path, pool: IPv4Network) -> IPv4Network:
    """A home keeps the block that it has, whatever the pool now is, since its sandboxes use it.

    The claim is a link to the runtime folder, and lapses when that is unmounted.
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


def give_up(runtime: Path) -> None:
    with all_homes_locked():
        for link in _CLAIMS.glob("*"):
            if link.readlink() == runtime:
                link.unlink()
