"""Writes blobs and manifests to a repository. The block server loads this module."""

from collections.abc import Callable, Iterable

from agentenv_host.plugin.errors import NotFoundError
from agentenv_plugins.oci.session import Session

MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def upload_blob(session: Session, digest: str, size: int, content: Callable[[], bytes | Iterable[bytes]]) -> bool:
    """False if the repository had it already."""

    def attempt() -> bool:
        try:
            session.send("HEAD", f"blobs/{digest}").close()
        except NotFoundError:
            opened = session.send("POST", "blobs/uploads/")
            opened.close()
            url = opened.url.join(opened.headers.get("Location", "")).copy_merge_params({"digest": digest})
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
            session.send("PUT", str(url), headers, content).close()
            return True
        return False

    return session.retrying(f"upload {digest}", attempt)


def upload_manifest(session: Session, version: str, manifest: bytes) -> None:
    path, kind = f"manifests/{version}", {"Content-Type": MANIFEST}
    doing = f"push {version} to {session.access.repository}"
    session.retrying(doing, lambda: session.send("PUT", path, kind, lambda: manifest).close())
