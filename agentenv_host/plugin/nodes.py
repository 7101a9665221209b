"""How a plugin's operations reach the other nodes of a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentenv_host.plugin.errors import InvalidError

UNANSWERED = "Agentenv-Unanswered-Nodes"
"""On a cluster's list: the nodes whose part it lacks, with commas between them."""
COMPLETE = "Agentenv-Complete"
"""With the value `true`, a request gets 503 rather than a list that lacks a member's part."""
_UNSUPPORTED = "this cluster's provider does not let plugins reach other nodes"


class Nodes:
    """A cluster provider overrides all of this. A call raises UnavailableError if its other end is out of reach."""

    me = ""
    """This node's id."""

    def ids(self) -> Sequence[str]:
        """Of all that may have sandboxes: this one, the other members, and lost ones that may come back with some."""
        raise InvalidError(_UNSUPPORTED)

    def is_lost(self, node_id: str) -> bool:
        """Whether the cluster has given up on that node and its running sandboxes."""
        raise InvalidError(_UNSUPPORTED)

    async def call(self, node_id: str, method: str, path: str, body: object = None) -> Any:
        """Has that node serve, or route, it as the caller's request. Returns its JSON, or raises its error."""
        raise InvalidError(_UNSUPPORTED)

    def hostname(self) -> str:
        """The name or address by which the other nodes reach this one."""
        raise InvalidError(_UNSUPPORTED)

    def announce(self, service: str, url: str | None) -> None:
        """Soon tells all nodes where this one serves something, or that it does not. It lasts until the agent exits."""
        raise InvalidError(_UNSUPPORTED)

    def announced(self, service: str) -> Mapping[str, str]:
        """By id, the URLs of the members that have announced it. It costs no call."""
        raise InvalidError(_UNSUPPORTED)

    def key_for(self, purpose: str) -> bytes:
        """32 bytes that only the nodes know, and that are the same on all."""
        raise InvalidError(_UNSUPPORTED)

    async def read(self, name: str) -> str | None:
        """A value that all nodes share. Its name starts with the plugin's and a slash."""
        raise InvalidError(_UNSUPPORTED)

    async def read_all(self, folder: str) -> Mapping[str, str]:
        """By name, those whose names start with `folder` and a slash."""
        raise InvalidError(_UNSUPPORTED)

    async def swap(self, name: str, old: str | None, new: str | None, kept_s: int | None) -> bool:
        """Compare and swap, where None is no value. The new one expires some minutes after any `kept_s`."""
        raise InvalidError(_UNSUPPORTED)
