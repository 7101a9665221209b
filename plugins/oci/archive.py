"""An image in a tar: an OCI layout, or what `docker save` writes. Nothing is unpacked."""

import hashlib
import posixpath
import tarfile
from typing import BinaryIO

from pydantic import BaseModel, Field, RootModel

from agentenv_host.plugin.blobs import Blob, FileBlob
from agentenv_host.plugin.errors import InvalidError, SourceError
from agentenv_host.plugin.images import TAR, Image
from agentenv_plugins.oci import documents
from agentenv_plugins.oci.documents import Descriptor, IndexOrManifest

MAX_MEMBERS = 100_000
MAX_LINK_HOPS = 8
_ONE_IMAGE_HINT = "save one image alone"


class _DockerManifest(BaseModel):
    Config: str
    Layers: list[str] = Field(max_length=documents.MAX_LAYERS)


def read_archive(file: BinaryIO) -> Image:
    archive = _Archive(file)
    if not archive.has("index.json"):
        return _from_docker(archive)

    def blob_of(descriptor: Descriptor) -> Blob:
        return archive.blob(f"blobs/{descriptor.digest.replace(':', '/')}", descriptor.digest)

    index = documents.read_all(archive.blob("index.json"))
    entries = documents.parse(IndexOrManifest, index, "index").manifests or ()
    if len({entry.digest for entry in entries if entry.platform.runs_here()}) > 1:
        raise InvalidError("the archive holds several images", hint=_ONE_IMAGE_HINT)
    manifest, _ = documents.follow_to_manifest(index, lambda entry: documents.read_all(blob_of(entry)))
    return documents.image_of(manifest, blob_of, None)


def _from_docker(archive: "_Archive") -> Image:
    if not archive.has("manifest.json"):
        raise InvalidError("that is neither an OCI layout nor an archive from docker save: it has no index or manifest")
    saved = documents.parse(
        RootModel[list[_DockerManifest]], documents.read_all(archive.blob("manifest.json")), "manifest"
    ).root
    if len(saved) != 1:
        raise InvalidError(f"the archive holds {len(saved)} images", hint=_ONE_IMAGE_HINT)
    layers = [(archive.blob(path), TAR) for path in saved[0].Layers]
    return documents.assemble(documents.read_all(archive.blob(saved[0].Config)), layers, None)


class _Archive:
    def __init__(self, file: BinaryIO) -> None:
        self._fd = file.fileno()
        self._members: dict[str, tarfile.TarInfo] = {}
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                for _, member in zip(range(MAX_MEMBERS), archive, strict=False):
                    self._members[posixpath.normpath(member.name)] = member
        except (tarfile.TarError, ValueError, ArithmeticError, IndexError, MemoryError, RecursionError) as error:
            raise SourceError(f"cannot read the archive: {error}", hint="it is not a tar, or was cut short") from error

    def has(self, path: str) -> bool:
        return path in self._members

    def blob(self, path: str, digest: str | None = None) -> Blob:
        """Without a `digest`, the content is hashed and trusted."""
        member = self._members.get(posixpath.normpath(path))
        for _ in range(MAX_LINK_HOPS):  # Docker links a layer that occurs twice
            if member and (member.issym() or member.islnk()):
                folder = posixpath.dirname(member.name) if member.issym() else ""
                member = self._members.get(posixpath.normpath(posixpath.join(folder, member.linkname)))
        if not (member and member.isreg()) or member.issparse():
            raise SourceError(f"the archive lacks {path[:200]!r}", hint="it may have been cut short")
        blob = FileBlob(self._fd, member.offset_data, member.size, digest or repr(path[:200]))
        if not digest:
            found = hashlib.sha256()
            for chunk in blob.unchecked_chunks():
                found.update(chunk)
            blob.digest = f"sha256:{found.hexdigest()}"
        return blob
