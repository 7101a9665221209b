"""What is kept in the snapshot store, and under which keys. This is a stored format. No I/O."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.stored import Stored

LAYERS, MANIFESTS, PINS, SWEEPS = "layers", "manifests", "pins", "sweeps"


class StoredSnapshot(Stored):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    format: Literal[1] = 1
    manifest: Manifest
    vmm_state: bytes | None
    layers: dict[str, Annotated[str, Field(pattern=rf"^{LAYERS}/[a-z0-9]+-[0-9a-f]+-[0-9]+$")]]
    """The key of each layer of the manifest, by the id that it had on the node that sent it."""


class Sweep(Stored):
    format: Literal[1] = 1
    keys: list[str]


def layer_key(digest: str, size: int) -> str:
    return f"{LAYERS}/{digest.replace(':', '-')}-{size}"


def digest_and_size(key: str) -> tuple[str, int]:
    algorithm, digits, size = key.removeprefix(f"{LAYERS}/").split("-")
    return f"{algorithm}:{digits}", int(size)


def pinned_key(pin: str) -> str:
    return pin.removeprefix(f"{PINS}/").rpartition("/")[0]


def manifest_names(keys: Iterable[str]) -> set[str]:
    return {key.removeprefix(f"{MANIFESTS}/") for key in keys if key.startswith(f"{MANIFESTS}/")}


def manifest_key(name: str) -> str:
    """A snapshot's name in the store is the id that it had on the node that made it."""
    return f"{MANIFESTS}/{name}"
