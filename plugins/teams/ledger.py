"""Adds up a team's use over the nodes of a cluster. Each node writes its own share, by compare and swap."""

from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import Field

from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.stored import Stored

Amounts = Mapping[str, int]
"""By the names of a quota's limits."""


class Shares(Stored):
    """This is a stored format."""

    format: Literal[1] = 1
    by_node: dict[str, dict[str, int]] = Field(default={})


class Ledger:
    """As on a host without a cluster."""

    async def record(self, team: str, own: Amounts, check: Callable[[Amounts], None] = lambda _: None) -> None:
        """Makes `own` this node's share, unless `check` refuses the team's total with it."""
        check(own)


class ClusterLedger(Ledger):
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    async def record(self, team: str, own: Amounts, check: Callable[[Amounts], None] = lambda _: None) -> None:
        nodes, name = self._nodes, f"teams/use/{team}"
        while True:
            shares = Shares.model_validate_json((text := await nodes.read(name)) or "{}")
            by_node = shares.by_node | {nodes.me: dict(own)}
            counted = [share for node, share in by_node.items() if node == nodes.me or not nodes.is_lost(node)]
            check({limit: sum(share.get(limit, 0) for share in counted) for limit in own})
            if shares.by_node.get(nodes.me, dict.fromkeys(own, 0)) == own:
                return
            if await nodes.swap(name, text, shares.model_copy(update={"by_node": by_node}).model_dump_json(), None):
                return
