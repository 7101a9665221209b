"""Fetches the official Firecracker release, pinned by its hash."""

import hashlib
import http.client
import io
import re
import tarfile
import urllib.request
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from agentenv_host.plugin import cpu
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.files import sync
from agentenv_host.plugin.host import Settings

VERSION = "v1.16.1"
_FIRST_PINNED_SHA256 = "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a"
MAX_ARCHIVE_BYTES = 256 << 20
STALL_TIMEOUT_S = 60


class FirecrackerSettings(Settings):
    table = "firecracker"
    binary: Path | None = None
    """A statically linked build to use instead of the release."""
    release_url: str = (
        "https://github.com/firecracker-microvm/firecracker/releases/download"
        f"/{VERSION}/firecracker-{VERSION}-{cpu.ARCHITECTURE}.tgz"
    )
    release_sha256: str = Field(
        default="382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6", pattern="^[0-9a-f]{64}$"
    )
    async_disks: bool = False
    """Firecracker's io_uring engine, which it calls a developer preview. Without it a slow disk stops every device."""
    cpu_template: str | None = Field(default=None, pattern="^(C3|T2|T2S|T2CL|T2A|/.+)$")
    """A static one's name, or the absolute path of a custom one's JSON."""

    @model_validator(mode="before")
    @classmethod
    def _keep_older_mirrors(cls, given: Any) -> Any:
        """Settings of the first release may name a mirror of its Firecracker, and leave the digest to the default."""
        if isinstance(given, dict) and VERSION.removeprefix("v") not in str(given.get("release_url", VERSION)):
            return {"release_sha256": _FIRST_PINNED_SHA256, **given}
        return given


def download(url: str, sha256: str, target: Path) -> None:
    hint = "or name a Firecracker that you have in the setting firecracker.binary"
    try:
        with urllib.request.urlopen(url, timeout=STALL_TIMEOUT_S) as reply:
            archive = reply.read(MAX_ARCHIVE_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HostError(f"cannot download {url}: {error}", hint=f"check the network, {hint}") from error
    if (actual := hashlib.sha256(archive).hexdigest()) != sha256:
        raise HostError(
            f"{url} has the SHA-256 {actual}, not {sha256}",
            hint=f"try again, correct firecracker.release_sha256, {hint}",
        )

    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        wanted = re.compile(rf"firecracker-v[\d.]+-{cpu.ARCHITECTURE}")
        member = next((member for member in tar if wanted.fullmatch(Path(member.name).name)), None)
        if not (binary := member and tar.extractfile(member)):
            raise HostError(f"{url} holds no Firecracker for {cpu.ARCHITECTURE}")
        install(binary.read(), target)


def install(binary: bytes, target: Path) -> None:
    """Leaves either the whole binary at `target`, or nothing."""
    target.parent.mkdir(parents=True, exist_ok=True)
    (draft := target.with_name(".firecracker.draft")).write_bytes(binary)
    draft.chmod(0o755)  # the VMM's user owns nothing
    sync(draft)
    draft.replace(target)
    sync(target.parent)
