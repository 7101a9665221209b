"""An event as E2B's receivers expect it. The same bytes are stored, signed and sent. No I/O."""

import base64
import hashlib
import uuid
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from pydantic_core import to_json

from agentenv_host.plugin.operations import moment
from agentenv_host.plugin.outbox import LifecycleEvent
from agentenv_host.plugin.sandboxes import Reason

PREFIX = "sandbox.lifecycle."
EventType = Literal[
    "sandbox.lifecycle.created",
    "sandbox.lifecycle.forked",
    "sandbox.lifecycle.updated",
    "sandbox.lifecycle.paused",
    "sandbox.lifecycle.resumed",
    "sandbox.lifecycle.checkpointed",
    "sandbox.lifecycle.killed",
]
TYPES: tuple[EventType, ...] = get_args(EventType)
_KILL_REASONS = {Reason.KILLED: "request", Reason.EXPIRED: "timeout"}
"""Those that E2B has a word for."""


class Payload(NamedTuple):
    type: str
    body: bytes


def payloads_of(event: LifecycleEvent, at: float) -> Iterator[Payload]:
    """A fork's child is `created`, as in E2B, and then `forked`, as in AgentENV."""
    sandbox, data = event.sandbox, _data(event, at)
    for kind in (event.kind, "forked") if event.kind == "created" and sandbox.parent_id else (event.kind,):
        body = {
            # A dead node's sandbox is ended by another node, and again by its own if that comes back.
            "id": _derived_id(f"{sandbox.sandbox_id} killed") if event.ending else uuid.uuid4(),
            "version": "v2",
            "type": PREFIX + kind,
            "timestamp": moment(at),
            "event_data": data,
            "sandbox_id": sandbox.sandbox_id,
            "sandbox_execution_id": _derived_id(f"{sandbox.sandbox_id} {event.running_since}"),
            "sandbox_template_id": sandbox.template,
            "sandbox_build_id": event.template_version or "",
            "sandbox_team_id": sandbox.team,
        }
        yield Payload(PREFIX + kind, to_json(body))


def _data(event: LifecycleEvent, at: float) -> dict[str, Any]:
    sandbox = event.sandbox
    data: dict[str, Any] = {"sandbox_metadata": dict(sandbox.metadata)}
    if sandbox.parent_id:
        data["parent_sandbox_id"] = sandbox.parent_id
    if event.snapshot:
        data["snapshot_id"] = event.snapshot
    if ending := event.ending:
        data |= {"kill_reason": _KILL_REASONS.get(ending.reason, ending.reason), "host_fault": ending.host_fault}
    if event.kind in ("paused", "killed"):
        data["execution"] = {
            "started_at": moment(event.running_since),
            "vcpu_count": sandbox.cpu_count,
            "memory_mb": sandbox.memory_mib,
            # Its pause has reported that time already, and receivers add these up.
            "execution_time": 0 if event.was_paused else max(round((at - event.running_since) * 1000), 0),
        }
    return data


def _derived_id(name: str) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, name)


def signature(secret: str, body: bytes) -> str:
    """E2B's scheme, which is not an HMAC."""
    return base64.b64encode(hashlib.sha256(secret.encode() + body).digest()).decode().rstrip("=")
