"""Images, made from tars as the OCI and Docker specifications say. It shares no code with the plugin."""

import gzip
import hashlib
import json
from dataclasses import dataclass, field, replace

import zstandard

from tests.images.tars import member, tar

OCI = "application/vnd.oci.image"
DOCKER = "application/vnd.docker"


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def descriptor(media_type, content, **more):
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content), **more}


@dataclass(frozen=True)
class Layer:
    blob: bytes = field(repr=False)
    media_type: str
    diff_id: str

    @classmethod
    def of(cls, plain, compression="gzip"):
        blob = {"gzip": lambda: gzip.compress(plain, 1, mtime=0), "zstd": lambda: zstandard.compress(plain, 1)}
        if compression:
            return cls(blob[compression](), f"{OCI}.layer.v1.tar+{compression}", digest_of(plain))
        return cls(plain, f"{OCI}.layer.v1.tar", digest_of(plain))


def layer(*members, compression="gzip"):
    return Layer.of(tar(*members), compression)


@dataclass(frozen=True)
class Image:
    layers: tuple[Layer, ...] = ()
    process: dict = field(default_factory=dict)
    """Env, User and WorkingDir."""
    architecture: str = "amd64"
    docker: bool = False
    """With Docker's media types."""

    def plus(self, *layers, **process):
        return replace(self, layers=(*self.layers, *layers), process=self.process | process)

    @property
    def config(self):
        rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in self.layers]}
        document = {"os": "linux", "architecture": self.architecture, "config": self.process, "rootfs": rootfs}
        return json.dumps(document).encode()

    @property
    def media_type(self):
        return f"{DOCKER}.distribution.manifest.v2+json" if self.docker else f"{OCI}.manifest.v1+json"

    @property
    def manifest(self):
        config = descriptor(
            f"{DOCKER}.container.image.v1+json" if self.docker else f"{OCI}.config.v1+json", self.config
        )
        layers = [
            descriptor(f"{DOCKER}.image.rootfs.diff.tar.gzip" if self.docker else layer.media_type, layer.blob)
            for layer in self.layers
        ]
        document = {"schemaVersion": 2, "mediaType": self.media_type, "config": config, "layers": layers}
        return json.dumps(document).encode()

    @property
    def blobs(self):
        return [self.config, *(layer.blob for layer in self.layers)]

    def write_layout(self, folder):
        """Its name there is `latest`."""
        (folder / "blobs/sha256").mkdir(parents=True)
        for blob in (self.manifest, *self.blobs):
            (folder / "blobs" / digest_of(blob).replace(":", "/")).write_bytes(blob)
        (folder / "index.json").write_bytes(index_of(self, annotations={"org.opencontainers.image.ref.name": "latest"}))
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        return folder

    def saved(self):
        """As `docker save` wrote it before release 25."""
        layers = {f"{number}/layer.tar": layer.blob for number, layer in enumerate(self.layers)}
        listing = json.dumps([{"Config": "config.json", "RepoTags": None, "Layers": list(layers)}]).encode()
        files = layers | {"config.json": self.config, "manifest.json": listing}
        return tar(*(member(name, content) for name, content in files.items()))


def index_of(*images, **more):
    entries = [
        descriptor(i.media_type, i.manifest, platform={"os": "linux", "architecture": i.architecture}, **more)
        for i in images
    ]
    return json.dumps({"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": entries}).encode()
