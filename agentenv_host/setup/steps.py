"""What `agentenv setup` does: bring the guest files and the `base` template up to date."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from agentenv_host.agent import Agent
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.provider import Report
from agentenv_host.plugin.storage import Layer
from agentenv_host.setup.base_image import base_digest, build_base_image
from agentenv_host.setup.guest_files import build_guest_files, guest_digest
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.snapshots.manifest import Defaults, Manifest, Size
from agentenv_host.templates.names import BASE, DEFAULT_TAG, Template


async def set_up(agent: Agent, report: Report) -> None:
    cache = agent.config.agent.cache or agent.config.agent.home / "cache"
    size = agent.config.sandboxes.size()
    async with agent.catalog.hold() as hold:
        await _install_guest(agent, cache, hold, report)
        image = await _install_base(agent, cache, size, hold, report)
        report(f"Making sure that {BASE} has a snapshot for {agent.providers.vmm.name}")
        await agent.warm.of(image, size, hold)


def is_up_to_date(home: Path) -> bool:
    """Changes nothing, so it can be asked of a home that an agent is using."""
    query = "SELECT digest, recipe FROM guest, templates WHERE name = ? AND tag = ?"
    try:
        with closing(sqlite3.connect(f"{(home / 'state.db').as_uri()}?mode=ro", uri=True)) as db:
            return bool(db.execute(query, (BASE, DEFAULT_TAG)).fetchone() == (guest_digest(), base_digest()))
    except sqlite3.Error:
        return False


async def _install_guest(agent: Agent, cache: Path, hold: Hold, report: Report) -> None:
    installed = await agent.guests.find()
    if installed and installed.digest == guest_digest():
        return
    with host_failure("build the guest's files"):
        files = await asyncio.to_thread(build_guest_files, cache, report)
    report("Installing the guest's kernel and tools drive")
    tools = await _import(agent, files.tools_image, hold)
    await agent.guests.install(guest_digest(), files.kernel, files.initramfs, tools)


async def _install_base(agent: Agent, cache: Path, size: Size, hold: Hold, report: Report) -> Snapshot:
    installed = await agent.names.find(BASE)
    if installed and installed.snapshot_id and installed.recipe == base_digest():
        image = await hold.get(installed.snapshot_id)
        if image.manifest.size == size:
            return image
        manifest = image.manifest.model_copy(update={"size": size})
    else:
        with host_failure("build the base image"):
            raw = await asyncio.to_thread(build_base_image, cache, report)
        report("Storing the base image as a layer")
        manifest = Manifest(
            layer_format=agent.providers.storage.layer_format,
            size=size,
            disk_mib=raw.stat().st_size >> 20,
            defaults=Defaults(user="user"),
            image=(await _import(agent, raw, hold),),
        )
    image = await hold.add(lambda _: manifest)
    await agent.names.assign(Template(BASE, DEFAULT_TAG, image.id, recipe=base_digest()))
    return image


async def _import(agent: Agent, raw_image: Path, hold: Hold) -> Layer:
    with raw_image.open("rb") as file:
        return await agent.providers.storage.write_layer(await hold.new_layer_id(), file, ())
