"""The image provider, and its table of settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from pydantic import Field, field_validator

from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.errors import InvalidError, NotFoundError, SourceError
from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.images import Credentials, Image, ImageConfig, ImageSource, Pushed
from agentenv_plugins.oci import documents
from agentenv_plugins.oci.archive import read_archive
from agentenv_plugins.oci.blobs import RegistryBlob
from agentenv_plugins.oci.reference import Reference, is_loopback
from agentenv_plugins.oci.session import Access, Session, read_document
from agentenv_plugins.oci.uploads import upload_blob, upload_manifest


def _docker_config() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")


class OciSettings(Settings):
    table = "oci"
    docker_config: Path = Field(default_factory=_docker_config)
    mirrors: dict[str, str] = Field(default={})
    """Maps a prefix of a full image name, such as "docker.io", to its replacement in pulls."""
    plain_http: tuple[str, ...] = ()
    """Registries to reach without TLS, besides those on loopback."""
    timeout_s: float = Field(default=30, gt=0)
    retries: int = Field(default=5, ge=0)
    max_wait_s: float = Field(default=3600, ge=0)

    @field_validator("mirrors")
    @classmethod
    def _name_registries(cls, mirrors: dict[str, str]) -> dict[str, str]:
        for prefix in (*mirrors, *mirrors.values()):
            try:
                parsed = Reference.parse(f"{prefix}/a/b").name
            except InvalidError:
                parsed = None
            if parsed != f"{prefix}/a/b":
                raise ValueError(f"{prefix!r} is not like docker.io or mirror.example.com:5000/hub")
        return mirrors


class OciSource(ImageSource):
    name = "oci"

    def __init__(self, settings: OciSettings, timeout_scale: float) -> None:
        self._settings = settings
        self._scale = timeout_scale

    def check_reference(self, reference: str) -> None:
        Reference.parse(reference)

    def fetch(self, reference: str, credentials: Credentials | None) -> Image:
        wanted = Reference.parse(reference)
        actual = wanted.with_mirror(self._settings.mirrors)
        # Credentials go only to the registry that the client named, never to a mirror.
        session = self._session(actual, "pull", credentials if actual.registry == wanted.registry else None)

        def read_manifest(version: str) -> bytes:
            path, accept = f"manifests/{version}", {"Accept": ", ".join(documents.ACCEPTED)}
            try:
                content = session.retrying(f"pull {actual}", lambda: read_document(session.send("GET", path, accept)))
            except NotFoundError:
                raise NotFoundError(f"image {actual} not found") from None
            algorithm, is_digest, _ = version.partition(":")
            if is_digest and (found := documents.digest_of(content, algorithm)) != version:
                raise SourceError(f"the manifest {version} has the wrong digest, {found}")
            return content

        manifest, digest = documents.follow_to_manifest(
            read_manifest(actual.version), lambda to: read_manifest(to.digest)
        )
        pinned = f"{wanted.name}@{digest}"
        return documents.image_of(
            manifest, lambda blob: RegistryBlob(session, blob.digest, blob.size, blob.index_digest), pinned
        )

    def read_archive(self, archive: BinaryIO) -> Image:
        return read_archive(archive)

    def push_blob(self, reference: str, blob: Blob) -> bool:
        return upload_blob(self._session(Reference.parse(reference), "pull,push"), blob.digest, blob.size, blob.chunks)

    def push_image(self, reference: str, config: ImageConfig, layers: Sequence[Pushed]) -> str:
        target = Reference.parse(reference)
        session, config_json = self._session(target, "pull,push"), documents.encode_config(config, layers)
        manifest = documents.encode_manifest(config_json, layers)
        upload_blob(session, documents.digest_of(config_json), len(config_json), lambda: config_json)
        upload_manifest(session, target.version, manifest)
        return f"{target.name}@{documents.digest_of(manifest)}"

    def _session(self, reference: Reference, actions: str, credentials: Credentials | None = None) -> Session:
        settings = self._settings
        access = Access(
            registry=reference.registry,
            repository=reference.repository,
            plain_http=is_loopback(reference.registry) or reference.registry in settings.plain_http,
            docker_config=str(settings.docker_config.absolute()),
            username=credentials.username if credentials else None,
            password=credentials.password if credentials else None,
            timeout_s=settings.timeout_s * self._scale,
            retries=settings.retries,
            max_wait_s=settings.max_wait_s,
        )
        return Session(access, actions)
