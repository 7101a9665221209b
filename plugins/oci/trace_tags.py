"""Keeps a blob's trace in its repository, under a tag of its own. The block server loads this module.

The trace is an annotation of an artifact's manifest, so one request reads it, and no image's digest changes.
"""

import hashlib
import json
from contextlib import suppress

from agentenv_host.plugin.errors import NotFoundError, SourceError
from agentenv_plugins.oci.session import Access, Session, read_document
from agentenv_plugins.oci.uploads import MANIFEST, upload_blob, upload_manifest

_ARTIFACT = "application/vnd.agentenv.trace.v1+json"
_ANNOTATION = "agentenv.trace"
_EMPTY = b"{}"
_EMPTY_DIGEST = f"sha256:{hashlib.sha256(_EMPTY).hexdigest()}"


def read_trace(session: Session, digest: str) -> str:
    """Empty if there is none."""
    tag = _tag_of(digest)
    try:
        content = session.retrying(
            f"read {tag}", lambda: read_document(session.send("GET", f"manifests/{tag}", {"Accept": MANIFEST}))
        )
    except NotFoundError:
        return ""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(trace := json.loads(content)["annotations"][_ANNOTATION], str):
            return trace
    raise SourceError(f"the tag {tag} of {session.access.repository} holds no trace", hint="delete it")


def write_trace(access: Access, digest: str, trace: str) -> None:
    if access.username:
        raise SourceError("its password came with a request, and is used only for reading")
    session, empty = Session(access, "pull,push"), {"digest": _EMPTY_DIGEST, "size": len(_EMPTY)}
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": {"mediaType": _ARTIFACT, **empty},
        "layers": [{"mediaType": "application/vnd.oci.empty.v1+json", **empty}],
        "annotations": {_ANNOTATION: trace},
    }
    upload_blob(session, _EMPTY_DIGEST, len(_EMPTY), lambda: _EMPTY)
    upload_manifest(session, _tag_of(digest), json.dumps(manifest).encode())


def _tag_of(digest: str) -> str:
    return f"agentenv-trace-{digest.partition(':')[2][:64]}"
