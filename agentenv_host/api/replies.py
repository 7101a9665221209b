"""Reply bodies, in E2B's spelling. The SDKs fail on a missing field, and on any other shape of error."""

from datetime import UTC, datetime

from aiohttp import web

from agentenv_host.plugin import envd, errors
from agentenv_host.sandboxes.capture import Captured
from agentenv_host.sandboxes.records import Record
from agentenv_host.snapshots.manifest import Manifest
from agentenv_host.templates.names import Template

Json = dict[str, object]

# The SDKs repeat a request after 429 and 503, so those are only for errors that changed nothing.
_STATUS = {
    errors.InvalidError: 400,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.CapacityError: 429,
    errors.BusyError: 503,
}


def status_of(error: errors.AgentenvError) -> int:
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)


def error(status: int, message: str) -> Json:
    return {"code": status, "message": message}


def error_response(status: int, message: str) -> web.Response:
    return web.json_response(error(status, message), status=status)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


def _identity(record: Record, node: str) -> Json:
    return {
        "sandboxID": record.id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": node,
        "envdVersion": envd.VERSION,
    }


def connection(record: Record, node: str) -> Json:
    return _identity(record, node) | {"envdAccessToken": record.access_token}


def listed(record: Record, node: str) -> Json:
    return _identity(record, node) | {
        "state": "paused" if record.paused else "running",
        "startedAt": timestamp(record.started_at),
        "endAt": timestamp(record.end_at),
        "cpuCount": record.size.cpu_count,
        "memoryMB": record.size.memory_mib,
        "diskSizeMB": record.disk_mib,
        "metadata": record.metadata,
        "pausedRetentionSeconds": record.policy.paused_retention_s,
        "expiresAt": timestamp(record.deadline) if record.paused and record.deadline else None,
    }


def detail(record: Record, node: str) -> Json:
    on_timeout = "kill" if record.policy.on_timeout == "kill" else "pause"
    body = listed(record, node) | connection(record, node)
    body["lifecycle"] = {"onTimeout": on_timeout, "autoResume": record.policy.auto_resume}
    if record.paused:
        body["pauseMode"] = "full" if record.paused_with_memory else "filesystem"
    return body


def snapshot(template: Template) -> Json:
    return {
        "snapshotID": template.reference,
        "names": [template.reference],
        "sandboxID": template.sandbox_id,
        "createdAt": timestamp(template.created_at),
    }


def snapshot_detail(template: Template, manifest: Manifest) -> Json:
    return snapshot(template) | {
        "cpuCount": manifest.size.cpu_count,
        "memoryMB": manifest.size.memory_mib,
        "addedBytes": manifest.added_bytes,
        "diskLayers": [layer.id for layer in manifest.disk],
        "memoryLayers": [layer.id for layer in manifest.memory_layers],
        "vmm": vars(manifest.memory.platform.vmm) if manifest.memory else None,
    }


def capture_headers(captured: Captured) -> dict[str, str]:
    return {"Server-Timing": f"freeze;dur={captured.freeze_s * 1000:.3f}"}
