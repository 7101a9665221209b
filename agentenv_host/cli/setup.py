"""What `agentenv setup` does: bring the guest files and the `base` template up to date."""

import asyncio
import shutil
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from agentenv_host.agent.wiring import Agent
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.files import sync
from agentenv_host.plugin.guest import GuestBuilder
from agentenv_host.plugin.manifest import Defaults, Manifest, Size
from agentenv_host.plugin.provider import Report
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import Layer
from agentenv_host.plugin.templates import BASE, DEFAULT_TAG, Template
from agentenv_host.vm.guest_files import VERSION, VERSION_FILE


def is_up_to_date(home: Path, builder: GuestBuilder, sizes: Sequence[Size] = ()) -> bool:
    """Changes nothing, so it can be asked of a home that an agent is using. Each of `sizes` must have its capture."""
    query = "SELECT digest, recipe, snapshot_id FROM guest, templates WHERE name = ? AND tag = ?"
    capture = "SELECT 1 FROM cached_snapshots WHERE key GLOB ? OR key GLOB ?"
    try:
        with closing(sqlite3.connect(f"{(home / 'state.db').as_uri()}?mode=ro", uri=True)) as db:
            *digests, base_id = db.execute(query, (BASE, DEFAULT_TAG)).fetchone() or (None,)
            keys = [(f"guest {each} *", f"memory {base_id} {each} *") for each in map(Size.model_dump_json, sizes)]
            has_sizes = all(db.execute(capture, either).fetchone() for either in keys)
    except sqlite3.Error:
        return False
    return digests == [builder.guest_digest(), builder.base_digest()] and has_sizes


class Setup:
    def __init__(self, agent: Agent) -> None:
        self._config, self._catalog, self._guests = agent.node.config, agent.catalog, agent.guests
        self._names, self._warm = agent.names, agent.warm
        self._builder, self._filesystem = agent.providers.guest, agent.providers.filesystem
        self._storage, self._vmm_name = agent.providers.storage, agent.providers.vmm.name

    async def run(self, report: Report) -> None:
        cache, size = self._config.agent.cache or self._config.agent.home / "cache", self._config.sandboxes.size()
        async with self._catalog.lease() as lease:
            await self._install_guest(cache, lease, report)
            image = await self._install_base(cache, size, lease, report)
            report(f"Making sure that {BASE} has a snapshot for {self._vmm_name}")
            await self._warm.of(image, size, lease)
            for wanted in self._config.templates.prepared_sizes:
                report(f"Making sure of a shared guest with {wanted.cpu_count} vCPU and {wanted.memory_mib} MiB")
                await self._warm.prepare(image, self._config.sandboxes.size(wanted.cpu_count, wanted.memory_mib), lease)

    async def _install_guest(self, cache: Path, lease: Lease, report: Report) -> None:
        installed, digest = await self._guests.find(), self._builder.guest_digest()
        if installed and installed.digest == digest:
            return
        with host_failure("build the guest's files"):
            files = await asyncio.to_thread(self._builder.build_guest, cache, self._filesystem, report)
        report("Installing the guest's kernel and tools drive")
        tools, folder = await self._import(files.tools_image, lease), self._guests.folder
        with host_failure("install the guest's files"):
            await asyncio.to_thread(_copy_in, folder / digest, {"kernel": files.kernel, "initramfs": files.initramfs})
            await self._guests.replace(digest, tools)
            for old in [each for each in folder.iterdir() if each.name != digest]:
                await asyncio.to_thread(shutil.rmtree, old)

    async def _install_base(self, cache: Path, size: Size, lease: Lease, report: Report) -> Snapshot:
        installed, digest = await self._names.find(BASE), self._builder.base_digest()
        if installed and installed.snapshot_id and installed.recipe == digest:
            image = await lease.get(installed.snapshot_id)
            if image.manifest.size == size:
                return image
            manifest = image.manifest.changed(size=size)
        else:
            with host_failure("build the base image"):
                raw = await asyncio.to_thread(self._builder.build_base, cache, self._filesystem, report)
            report("Storing the base image as a layer")
            manifest = Manifest(
                layer_format=self._storage.layer_format,
                size=size,
                disk_mib=raw.stat().st_size >> 20,
                defaults=Defaults(user="user"),
                image=(await self._import(raw, lease),),
            )
        image = await lease.add(lambda _: manifest)
        await self._names.assign(Template(BASE, DEFAULT_TAG, image.id, recipe=digest))
        return image

    async def _import(self, raw_image: Path, lease: Lease) -> Layer:
        with raw_image.open("rb") as file:
            return await self._storage.write_layer(await lease.new_layer_id(), file, ())


def _copy_in(folder: Path, files: dict[str, Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in files.items():
        shutil.copyfile(source, folder / name)
        (folder / name).chmod(0o444)  # a VMM's user owns nothing
    (folder / VERSION_FILE).write_text(f"{VERSION}\n")
    for path in (*folder.iterdir(), folder, folder.parent):
        sync(path)
