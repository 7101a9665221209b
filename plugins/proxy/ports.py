"""How a sandbox's ports are connected to. No I/O."""

from collections.abc import Mapping
from typing import Any, NamedTuple

EXTENSION = "proxy"
"""The name under which a sandbox's record has these."""


class Ports(NamedTuple):
    https: tuple[int, ...] = ()
    expose_localhost: bool = True


def ports_in(stored: Mapping[str, Any]) -> Ports:
    return Ports(tuple(stored.get("httpsPorts", ())), stored.get("exposeLocalhostPorts", True))
