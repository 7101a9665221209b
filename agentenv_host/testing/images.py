"""The suite for image providers."""

import hashlib
import io
import json
import os
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO

import pytest

from agentenv_host.plugin import cpu
from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.errors import AgentenvError, InvalidError, NotFoundError
from agentenv_host.plugin.images import TAR, ImageConfig, ImageSource, Pushed
from agentenv_host.testing.provider import ProviderSuite

CONFIG = ImageConfig("someone", "/somewhere", {"NAME": "a=b"}, {"label": "text"})
_OCI = "application/vnd.oci.image"


class ImagesSuite(ProviderSuite[ImageSource]):
    layer_format = "overlaybd"
    """Of the layers that the suite pushes. Their bytes are arbitrary."""

    @pytest.fixture
    def repository(self) -> str:
        """One that the provider may push to. With ":" and a tag it is a reference."""
        raise NotImplementedError(f"{type(self).__name__} needs the fixture repository")

    def push(self, reference: str, *layers: "_BytesBlob") -> str:
        for blob in layers:
            self._latest.push_blob(reference, blob)
        pushed = [Pushed(self.layer_format, blob.digest, blob.size) for blob in layers]
        return self._latest.push_image(reference, CONFIG, pushed)

    async def test_it_tells_a_reference_from_nonsense(self, provider: ImageSource, repository: str) -> None:
        provider.check_reference(f"{repository}:absent")
        for nonsense in ("", "two words", f"{repository}:line\nbreak"):
            with pytest.raises(InvalidError):
                provider.check_reference(nonsense)
        with pytest.raises(NotFoundError):
            provider.fetch(f"{repository}:absent", None)

    async def test_a_pushed_image_is_fetched_as_it_was(self, provider: ImageSource, repository: str) -> None:
        layers = _noise(), _noise()
        self.push(f"{repository}:whole", *layers)
        image = provider.fetch(f"{repository}:whole", None)
        assert image.config == CONFIG
        assert [(layer.format, layer.blob.digest, layer.blob.size) for layer in image.layers] == [
            (self.layer_format, blob.digest, blob.size) for blob in layers
        ]
        assert [b"".join(layer.blob.chunks()) for layer in image.layers] == [blob.content for blob in layers]

    async def test_a_blob_is_pushed_once(self, provider: ImageSource, repository: str) -> None:
        blob = _noise()
        assert [provider.push_blob(f"{repository}:once", blob) for _ in range(2)] == [True, False]

    async def test_a_pinned_reference_does_not_follow_its_tag(self, provider: ImageSource, repository: str) -> None:
        def top_of(reference: str | None) -> str:
            assert reference
            provider.check_reference(reference)
            return provider.fetch(reference, None).layers[-1].blob.digest

        tag, old, new = f"{repository}:moving", _noise(), _noise()
        pins = self.push(tag, old), provider.fetch(tag, None).pinned
        self.push(tag, new)
        assert [top_of(reference) for reference in (*pins, tag)] == [old.digest, old.digest, new.digest]

    async def test_threads_read_exact_ranges_also_through_an_address(
        self, provider: ImageSource, repository: str
    ) -> None:
        self.push(f"{repository}:ranges", pushed := _noise())
        blob = provider.fetch(f"{repository}:ranges", None).layers[0].blob
        blobs = [blob]
        if address := blob.address:
            blobs.append(replace(address, location=json.loads(json.dumps(address.location))).open())
        offsets, lengths = (0, 1, 70_001, pushed.size - 1), (pushed.size, 4096, 3, 1)
        with ThreadPoolExecutor(len(offsets)) as threads:
            for each in blobs:
                assert list(threads.map(each.read, offsets, lengths)) == list(map(pushed.read, offsets, lengths))

    async def test_it_reads_an_oci_layout(self, provider: ImageSource) -> None:
        layers = [_BytesBlob(_tar({name: b"content"})) for name in ("lower", "upper")]
        with _file_of(_layout(layers)) as archive:
            image = provider.read_archive(archive)
            assert [b"".join(layer.blob.chunks()) for layer in image.layers] == [blob.content for blob in layers]
        assert [(layer.format, layer.diff_id) for layer in image.layers] == [(TAR, blob.digest) for blob in layers]
        assert (image.config, image.pinned) == (CONFIG, None)

    async def test_what_is_no_image_gets_an_error_for_people(self, provider: ImageSource) -> None:
        for content in (b"not a tar", _tar({"file": b"not an image"})):
            with _file_of(content) as archive, pytest.raises(AgentenvError):
                provider.read_archive(archive)


class _BytesBlob(Blob):
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.size = len(content)
        self.digest = f"sha256:{hashlib.sha256(content).hexdigest()}"

    def read(self, offset: int, length: int) -> bytes:
        return self.content[offset : offset + length]

    def unchecked_chunks(self) -> Iterator[bytes]:
        yield self.content


def _noise() -> _BytesBlob:
    """No repository has it yet."""
    return _BytesBlob(os.urandom(100_000))


@contextmanager
def _file_of(content: bytes) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


def _tar(files: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return output.getvalue()


def _layout(layers: list[_BytesBlob]) -> bytes:
    def document(**fields: object) -> _BytesBlob:
        return _BytesBlob(json.dumps(fields).encode())

    def entry(kind: str, blob: Blob) -> object:
        return {"mediaType": f"{_OCI}.{kind}", "digest": blob.digest, "size": blob.size}

    variables = [f"{name}={value}" for name, value in CONFIG.environment.items()]
    config = document(
        os="linux",
        architecture=cpu.OCI_ARCHITECTURE,
        config={"User": CONFIG.user, "WorkingDir": CONFIG.workdir, "Env": variables, "Labels": CONFIG.labels},
        rootfs={"type": "layers", "diff_ids": [layer.digest for layer in layers]},
    )
    manifest = document(
        schemaVersion=2,
        config=entry("config.v1+json", config),
        layers=[entry("layer.v1.tar", layer) for layer in layers],
    )
    files = {
        "oci-layout": document(imageLayoutVersion="1.0.0"),
        "index.json": document(schemaVersion=2, manifests=[entry("manifest.v1+json", manifest)]),
        **{f"blobs/{blob.digest.replace(':', '/')}": blob for blob in (manifest, config, *layers)},
    }
    return _tar({name: blob.content for name, blob in files.items()})
