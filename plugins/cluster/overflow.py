"""Lets a paused sandbox resume elsewhere when its own node is full and has not uploaded it yet."""

import asyncio
import time

from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.cluster import Node
from agentenv_host.plugin.placement import Placing
from agentenv_plugins.cluster.sandbox_table import SandboxTable
from agentenv_plugins.cluster.session import Session

STORED_WITHIN_S = 20
"""With a wait for room after it, this is still short of the SDKs' own timeout."""
POLL_S = 0.1


async def store_if_full(
    sandbox_id: str, node: Node, session: Session, table: SandboxTable, timeout_scale: float
) -> bool:
    """Whether it is now stored, and so should be placed afresh. It stops waiting as soon as this node has room."""
    deadline = time.monotonic() + STORED_WITHIN_S * timeout_scale
    while (
        (resident := node.resident(sandbox_id))
        and resident.state == "paused"
        and current_caller().may_reach(resident.team)
        and session.connected.is_set()
        and len(session.view.members) > 1
        and (await node.candidacy(Placing("resume", resident.template))).lack
        and time.monotonic() < deadline
    ):
        if resident.released and (entry := (await table.read(sandbox_id)).entry) and entry.state == "stored":
            return True
        node.request_upload(sandbox_id)
        await asyncio.sleep(POLL_S)
    return False
